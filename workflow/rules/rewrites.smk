# `snakemake rewrites` times the rewrites of real layers, which needs PyTorch. See docs/rewrites.md.

from seer.core.units import parse_seconds

REWRITES_S = parse_seconds(str(PLAN.settings["budget"]))


rule rewrite_problems:
    output:
        f"{RESULTS}/problems/rewrites/workloads.csv",
    params:
        problems=min(100_000, 20 + int(20 * REWRITES_S)),
        seed=PLAN.seed,
    shell:
        "{SEER} generate workloads --count {params.problems} --seed {params.seed} --out {output:q}"


rule rewrites:
    input:
        rules.rewrite_problems.output,
    output:
        f"{RESULTS}/tables/rewrites.parquet",
    params:
        out=subpath(output[0], parent=True),
        journal=f"{RESULTS}/journals/rewrites",
        budget=REWRITES_S,
    resources:
        gpu=1,
        runtime=lambda wildcards, attempt: job_minutes(REWRITES_S, attempt),
    shell:
        "{SEER} measure --level rewrite --problems {input:q} --out {params.out:q}"
        " --journal {params.journal:q} --budget {params.budget:.3f} --device any"
