"""A simulation at the terminal: its progress, and then its figures."""

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from gangline.formats.documents import printable
from gangline.offline.simulation import figures
from gangline.offline.simulation.machines import Failures
from gangline.offline.simulation.report import Report, Variant, compare
from gangline.offline.simulation.site import Site
from gangline.offline.simulation.workload import TimedJob


def compare_with_progress(
    site: Site, jobs: list[TimedJob], variants: dict[str, Variant], failures: Failures | None
) -> Report:
    console = Console(stderr=True)
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        tasks = {policy: bar.add_task(policy, total=len(jobs)) for policy in variants}
        return compare(site, jobs, variants, lambda policy: bar.advance(tasks[policy]), failures)


def show(report: Report) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 120
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for result in report.results:
        table.add_column(Text(result.policy), justify="right", overflow="fold")
    for part in (
        figures.overall,
        figures.recoveries,
        figures.median_waits,
        figures.waits,
        figures.waits_by_priority,
        figures.waits_by_queue,
        figures.racks,
        figures.pools,
    ):
        for figure in part(report):
            table.add_row(Text(printable(figure.title)), *figure.texts)
        table.add_section()
    about = Text(f"{printable(report.input)} {figures.failures(report)}".strip())
    console.print(figures.headline(report), about, "", table, sep="\n")
    for note in figures.notes(report):
        console.print(Text(f"Note: {printable(note)}", "dim"))
