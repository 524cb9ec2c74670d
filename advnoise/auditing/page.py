"""The audit as one HTML page. The words are in ``templates/``, where all values are escaped."""

import math
import os
from functools import partial

import jinja2

from advnoise import tables
from advnoise.auditing import figures, pictures
from advnoise.auditing.results import Audit
from advnoise.evaluation.report import Report


def render(found: Audit) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("advnoise.auditing"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    report = found.report
    environment.filters |= {
        "percent": lambda rate: f"{tables.percent(rate)}\N{NO-BREAK SPACE}%",
        "interval": tables.interval,
        "number": "{:,}".format,
        "size": found.size,
        "class_name": partial(_class_name, report),
        "file_name": partial(_file_name, report),
        "noise_picture": pictures.noise,
    }
    environment.tests["finite"] = math.isfinite
    return environment.get_template("page.html").render(
        audit=found,
        report=report,
        attack=found.attack,
        overall=figures.Standing.of(report),
        classes=figures.by_class(report),
        clean_accuracy=figures.clean_accuracy,
        copies=figures.copies(report),
        chart=pictures.chart(found),
        examples=pictures.examples(found),
    )


def _class_name(report: Report, label: int) -> str:
    if label < 0:
        return "no answer (NaN)"
    return report.class_names[label] if report.class_names else f"class {label}"


def _file_name(report: Report, path: str) -> str:
    return path.removeprefix(f"{report.provenance['data']['root']}{os.sep}")
