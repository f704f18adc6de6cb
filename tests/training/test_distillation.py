"""Distilling the latency net's ensemble, on a cut of the recorded measurements and surveys."""

import numpy as np

from seer.measurement.tables.io import read_table, write_shard
from seer.prediction import nets
from seer.prediction.features import feature_matrix
from seer.prediction.model import Model
from seer.training import distillation, fit
from seer.training.dataset import Survey, load_dataset, load_kernels, load_survey
from tests.conftest import ROOT
from tests.fakes.site.small_nets import shrink

DATA = ROOT / "data/h100"


def test_the_student_is_one_net_that_agrees_with_its_teacher_on_new_problems(monkeypatch, tmp_path):
    shrink(monkeypatch.setattr)
    teachers = []

    def distil(teacher, *others):
        teachers.append(teacher)
        return distillation.distil(teacher, *others)

    monkeypatch.setattr(fit, "MIN_SURVEYED", 1000)
    monkeypatch.setattr(fit, "distil", distil)
    # This teacher is barely trained, so the measurements would pull the student away from it.
    monkeypatch.setattr(distillation, "_MEASURED_COPIES", 0)
    monkeypatch.setattr(distillation, "_EPOCHS", 12)
    answers = read_table(DATA / "survey-1/answers.parquet", "answers")
    write_shard(
        tmp_path, {"answers": answers.frame.sample(2500, random_state=0)}, answers.provenance
    )
    dataset = load_dataset([DATA / "default"])
    dataset = dataset._replace(rows=dataset.rows[dataset.rows["problem_id"] < "1"])
    kernels, survey = load_kernels([DATA / "default"]), load_survey([tmp_path], dataset)
    new, survey = survey.convs[2000:], Survey(survey.rows[:2000], survey.convs[:2000])
    model = Model(*fit.fit_model(dataset, kernels, survey, 1, lambda *_: None))

    features = feature_matrix(new, model.peak_rates)
    launches = [
        (row, estimate.variant_index, estimate.split_k)
        for row, estimates in enumerate(model.engines.propose(features))
        for estimate in estimates
    ]
    rows, variants, split_k = np.array(launches).T
    student, teacher = (
        net.latency(net.encode(features), rows, variants, split_k.astype(float))
        for net in (model.kernel_model, *teachers)
    )
    assert (len(student.outputs), len(teacher.outputs)) == (1, 2)
    start = nets.log_time(teacher.outputs[0], teacher.geometry.terms, np)
    before, after = (np.abs(y - teacher.log_time).mean() for y in (start, student.log_time))
    assert after < 0.9 * before
    assert 0.8 < np.median(student.spread / teacher.spread) < 1.25
