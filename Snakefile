"""generate -> measure -> tables -> survey -> train -> evaluate -> report. See docs/measuring.md."""

from snakemake.utils import min_version

min_version("9.17")


include: "workflow/rules/common.smk"
include: "workflow/rules/measure.smk"
include: "workflow/rules/survey.smk"
include: "workflow/rules/model.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/operators.smk"
include: "workflow/rules/rewrites.smk"
include: "workflow/rules/shipped.smk"
include: "workflow/rules/paper.smk"
include: "workflow/rules/notebooks.smk"
include: "workflow/rules/kernels.smk"


rule all:
    default_target: True
    input:
        rules.evaluate.output,
        rules.evaluate_engines.output,
        rules.report.output,
        [paper_table("summary", CUT)] if PLAN.shards and PLAN.settings["datasets_cut"] else [],
