"""The page about measurements and their model."""

from collections.abc import Callable

from seer.report import health, learning, picks, roofline, times, winners
from seer.report.parts import Page, Section
from seer.report.study import Study


def worst_cases(study: Study) -> Section:
    tables = [*picks.worst(study, "cuDNN"), *picks.worst(study, "seer"), *times.worst(study)]
    text = f"Where cuDNN's heuristic and seer go furthest wrong. {study.held_out}"
    return Section("Worst cases", text if tables else study.why_unscored, tables)


_SECTIONS = {
    "the picks": picks.section,
    "the times": times.section,
    "the worst cases": worst_cases,
    "the maps": winners.section,
    "the roofline": roofline.section,
    "error against data": learning.section,
    "the health": health.section,
}


def page_of(study: Study, progress: Callable[[str], None] = lambda _: None) -> Page:
    sections = []
    for name, make in _SECTIONS.items():
        progress(name)
        sections.append(make(study))
    card, rows = study.card, study.rows
    held_out = rows["problem"][rows["split"] == study.split].nunique()
    text = (
        f"{rows['timed'].sum():,} times of {len(study.dataset.convs):,} problems, measured with "
        f"cuDNN {card['cudnn_version']}, of which {held_out:,} are in the {study.split} split."
    )
    if model := study.model:
        text += f" The model is of the {model.gpu}, and its basis is '{model.basis}'."
    figures = [*picks.figures(study), *times.figures(study), *health.figures(study)]
    title = f"Convolutions on the {card['device_name']}"
    return Page(title, text, figures, study.warnings, sections)
