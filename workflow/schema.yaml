$schema: "https://json-schema.org/draft/2020-12/schema"
description: The settings of seer's workflow.
type: object
additionalProperties: false
required: [profiler, repeats, budget, seed, measure, results, csv, sets]
properties:
  profiler:
    description: The profiler for the sets that name none of their own.
    enum: &profilers [cupti, nsys, nvprof, events]
  repeats:
    description: Timed calls per candidate. Slow calls get fewer.
    type: integer
    minimum: 1
    maximum: 1000
  budget:
    description: Measuring time over all sets, in seconds or as 90s, 5m or 1h.
    type: [number, string]
  shards:
    description: The number of jobs to divide each set into. By default, one for each GPU that the run sees at its start.
    type: integer
    minimum: 1
    maximum: 1000
  epochs:
    description: Passes over the data in training. By default, that of `seer train`.
    type: integer
    minimum: 1
    maximum: 10000
  base:
    description: >-
      The model that training starts from: nearest for the shipped one that suits the GPU, a
      model's folder, or none to train from scratch.
    type: string
    minLength: 1
  survey:
    description: The time for querying cuDNN's heuristic on unmeasured problems, or 0 for none.
    type: [number, string]
  architectures:
    description: The compute capabilities that `snakemake engine_lists` surveys, such as 8.9 or 8.0,12.0.
    type: [number, string]
  earlier:
    description: >-
      The results of earlier runs. The last one's model chooses this run's problems and engines,
      and this run's model learns from all of them.
    type: array
    items: {type: string, minLength: 1}
  seed:
    description: Another seed gives other problems, except in the frozen test set.
    type: integer
    minimum: 0
    maximum: 2147483647
  measure:
    description: >-
      auto measures where there is a GPU, and else rebuilds from `recorded`. Use always to submit
      from a cluster's node that has none.
    enum: [auto, always, never]
  recorded:
    description: A folder of shards to use when nothing is measured. By default, data/h100/default.
    type: string
  results:
    description: Where everything is written.
    type: string
    minLength: 1
  csv:
    description: Write the tables as CSV too.
    type: boolean
  datasets:
    description: The SEER data sets to measure, by their names in `seer paper plan --help`. By default, all.
    type: array
    minItems: 1
    items: {type: string}
  datasets_budget:
    description: The time that the SEER data sets are thinned to, or `full` for the whole grids.
    type: [number, string]
  datasets_cut:
    description: Whether the default run measures a very small sample of the SEER data sets.
    type: boolean
  kernels_budget:
    description: The time limit for sweeping the examples in kernels/, over all three.
    type: [number, string]
  sets:
    description: The sets to measure, by their names in `seer generate --help`.
    type: object
    additionalProperties:
      type: object
      additionalProperties: false
      required: [count]
      properties:
        count:
          description: The maximum number of problems to measure. 0 drops the set.
          type: integer
          minimum: 0
          maximum: 10000000
        weight:
          description: The set's share of the budget, relative to the other weights. By default, 1.
          type: number
          exclusiveMinimum: 0
        shards:
          description: The number of jobs for this set, at least one per 200,000 problems.
          type: integer
          minimum: 1
          maximum: 1000
        profiler:
          enum: *profilers
        counters:
          description: The weight of one pass of hardware counters over the set. By default, none.
          type: number
          minimum: 0
