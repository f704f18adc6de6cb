# Query cuDNN's heuristic on many more problems than there is time to measure.

from seer.cuda.deviceless import ARCHITECTURES

EVERY_ARCHITECTURE = ",".join(f"{major}.{minor}" for major, minor in ARCHITECTURES)
SURVEYED_ARCHITECTURES = str(PLAN.settings.get("architectures", EVERY_ARCHITECTURE)).split(",")
LIST_SETS, LIST_PROBLEMS, LIST_SEED = ("networks", "random", "workloads"), 5000, 700


rule survey_problems:
    output:
        f"{RESULTS}/problems/survey/{{set,{'|'.join(SURVEYED_SETS)}}}.csv",
    params:
        problems=PLAN.surveyed,
        seed=PLAN.seed + SURVEY_SEEDS,
    shell:
        "{SEER} generate {wildcards.set} --count {params.problems} --seed {params.seed}"
        " --out {output:q}"


rule survey:
    input:
        problems=rules.survey_problems.output,
        table=rules.tables.output[0],
    output:
        f"{RESULTS}/survey/{{set,{'|'.join(SURVEYED_SETS)}}}/answers.parquet",
    params:
        out=subpath(output[0], parent=True),
        budget=PLAN.survey_s,
    threads: share_of_cores(8)
    resources:
        gpu=1,
        runtime=lambda wildcards, attempt: job_minutes(PLAN.survey_s, attempt),
    shell:
        "{SEER} survey --problems {input.problems:q} --engines-of {input.table:q}"
        " --out {params.out:q} --budget {params.budget:.3f} --processes {threads} --device any"


# `snakemake engine_lists` needs no GPU. It asks the installed cuDNN about each architecture.


rule architecture_problems:
    output:
        f"{RESULTS}/problems/architectures/{{set,{'|'.join(LIST_SETS)}}}.csv",
    shell:
        "{SEER} generate {wildcards.set} --count {LIST_PROBLEMS} --seed {LIST_SEED} --out {output:q}"


rule architecture_survey:
    input:
        rules.architecture_problems.output,
    output:
        f"{RESULTS}/architectures/{{architecture,[0-9.]+}}/{{set,{'|'.join(LIST_SETS)}}}/answers.parquet",
    params:
        out=subpath(output[0], parent=True),
    shell:
        "{SEER} survey --problems {input:q} --architecture {wildcards.architecture}"
        " --out {params.out:q} --processes {threads}"


rule engine_lists:
    input:
        expand(
            f"{RESULTS}/architectures/{{architecture}}/{{set}}/answers.parquet",
            architecture=[name.strip() for name in SURVEYED_ARCHITECTURES],
            set=LIST_SETS,
        ),
    output:
        directory(f"{RESULTS}/engine-lists"),
    shell:
        "{SEER} survey --learn {input:q} --out {output:q}"
