# `snakemake shipped_models` rebuilds all of seer/models from data/. See docs/model.md.

from seer.core.resources import project_file

SHIPPED = f"{RESULTS}/shipped"
SHIPPED_EPOCHS = 140


def tables_in(folder):
    """Return the tables in a folder of data/, which only a checkout has in full."""
    path = project_file(f"data/{folder}")
    return sorted(map(str, path.rglob("*.parquet"))) or [f"{path}/measurements.parquet"]


rule shipped_h100:
    input:
        tables_in("h100"),
    output:
        f"{SHIPPED}/h100/model.json",
    params:
        tables=str(project_file("data/h100")),
        out=subpath(output[0], parent=True),
        epochs=SHIPPED_EPOCHS,
    shell:
        "{SEER} train {params.tables:q} --out {params.out:q} --epochs {params.epochs}"


rule shipped_h200:
    input:
        tables_in("h200/calibration"),
        base=rules.shipped_h100.output[0],
    output:
        f"{SHIPPED}/h200/model.json",
    params:
        tables=str(project_file("data/h200/calibration")),
        base=subpath(input.base, parent=True),
        out=subpath(output[0], parent=True),
    shell:
        "{SEER} train {params.tables:q} --base {params.base:q} --out {params.out:q}"


rule shipped_heuristic:
    input:
        tables_in("h100"),
    output:
        f"{SHIPPED}/h100/operators/heuristic.npz",
    params:
        tables=rules.shipped_h100.params.tables,
        out=f"{SHIPPED}/h100",
    shell:
        "{SEER} operators heuristic {params.tables:q} --out {params.out:q}"


rule shipped_operators:
    input:
        tables_in("h100/operators"),
        rules.shipped_h100.output,
        rules.shipped_heuristic.output,
    output:
        f"{SHIPPED}/h100/operators/times.npz",
    params:
        tables=str(project_file("data/h100/operators")),
        model=f"{SHIPPED}/h100",
    shell:
        "{SEER} operators train {params.tables:q} --model {params.model:q} --out {params.model:q}"


rule shipped_models:
    input:
        rules.shipped_h200.output,
        rules.shipped_operators.output,
