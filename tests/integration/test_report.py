import csv
import math

from hypothesis import given
from hypothesis import strategies as st

from outlast.cli.reports import charts
from outlast.trainer import Csv, Loss
from rig.jobs import outlast
from rig.pages import Page
from rig.trainers import mean_square

AWKWARD = """=1+1 "><img src=x onerror=alert(1)> '{{ 7*7 }}' &amp;"""


def report(url, folder):
    result = outlast("report", url, "--output", folder / "new folder/report.html")
    assert (result.code, result.out) == (0, f"{folder}/new folder/report.html\n"), result.err
    return Page(folder / "new folder/report.html")


def test_it_shows_the_loss_and_the_rollback_and_keeps_a_users_text_as_text(make, tmp_path):
    def loss(model, batch):
        return Loss(mean_square(model, batch), metrics={AWKWARD: 2})

    trainer, losses = make(url=AWKWARD, loss=loss, loggers=[Csv(tmp_path / "log.csv")]), {}
    for step in trainer.steps(20):
        losses[step.number] = step.loss
        if step.number == 12 and not step.replayed:
            trainer.model[0].weight.data.fill_(float("nan"))
    page = report(trainer.url, tmp_path)

    heights = [float(point.split(",")[1]) for point in page.find("polyline", "line")[0]["points"].split()]
    assert len(heights) == 20 and losses[1 + heights.index(min(heights))] == max(losses.values())
    assert (page.count("g", "rollback"), page.count("g", "of-nan"), page.count("polygon", "stairs")) == (
        1,
        2,
        1,
    )
    assert "rolled back from step 12 to 10" in page.text and page.count("span", "of-useful") == 1

    assert f"{AWKWARD} · Outlast" in page.text and f"train/{AWKWARD}" in page.text
    assert not [
        name for _, attributes in page.elements for name in attributes if name in ("src", "href", "onerror")
    ]
    with (tmp_path / "log.csv").open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert f"train/{AWKWARD}" in cells and not [cell for cell in cells if cell.startswith(("=", "+", "@"))]


def test_a_run_that_has_done_no_step_has_a_page_and_a_bad_path_an_error(make, tmp_path):
    url = make().url
    assert "No loss is on record" in report(url, tmp_path).text
    refused = outlast("report", url, "-o", tmp_path)
    assert refused.code == 2 and "cannot write" in refused.err


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=9),
    st.integers(1, 999),
)
def test_any_losses_lie_inside_the_chart(losses, repeats):
    points = list(enumerate(losses * repeats))
    chart = charts.Chart(charts.count_axis(len(points), 10), charts.value_axis(losses), 300)
    line, band = chart.curve(points)
    corners = [[float(number) for number in point.split(",")] for point in f"{line} {band}".split()]
    assert len(corners) <= 1500 and 1 <= len(chart.up.ticks) <= 12
    assert all(0 < x < charts.WIDTH and 0 < y < 300 and math.isfinite(y) for x, y in corners)
