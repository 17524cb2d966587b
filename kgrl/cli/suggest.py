"""The `suggest` command, which finds missing facts for review."""

import time
from pathlib import Path

from kgrl.cli.ask import (
    AddressOption,
    CandidatesOption,
    CompletenessOption,
    DeviceOption,
    RestrictHeadsOption,
    TypeOption,
    load_model,
)
from kgrl.cli.options import ExcludeOption, MaxDegreeOption, OptionalOutputPath, RepeatedOption, ViaOption
from kgrl.cli.output import print_line, stderr_console, stdout_console
from kgrl.report.formatting import format_confidence_notes, format_count, format_percent
from kgrl.report.metric_tables import format_search_note
from kgrl.report.terminal import ProgressBar, render_suggestions


def suggest(
    model: Path,
    /,
    *,
    out: OptionalOutputPath = None,
    relation: RepeatedOption = (),
    top: int = 100,
    max_per_entity: int | None = None,
    types: TypeOption = (),
    candidates: CandidatesOption = None,
    heads: RestrictHeadsOption = False,
    questions: int = 30_000,
    completeness: CompletenessOption = None,
    avoid: ExcludeOption = (),
    via: ViaOption = (),
    max_degree: MaxDegreeOption = None,
    overwrite: bool = False,
    device: DeviceOption = "auto",
    address: AddressOption = None,
) -> None:
    """Find the most confident facts that the graph lacks, for an expert to review.

    Args:
        model: A model directory written by `kgrl train`.
        out: Write a review page (.html), a table (.csv) or N-Triples (.nt). Default: print them.
        relation: Only facts of this relation. Can be repeated. Default: the model's --target relations, else all.
        top: How many facts to suggest.
        max_per_entity: The most suggestions that one entity may be the head or the tail of.
        questions: The maximum number of queries to run. The most promising run first.
        overwrite: Replace an existing file. An existing review page is replaced without --overwrite.
    """
    from kgrl.report.exports import check_output_path

    if out:
        check_output_path(out, overwrite)
    loaded_model = load_model(model, completeness, device, address)
    start_time = time.monotonic()
    with ProgressBar(stderr_console) as progress_bar:

        def show_progress(fraction_done: float) -> None:
            seconds_left = (time.monotonic() - start_time) * (1 / fraction_done - 1)
            progress_bar.update(fraction_done, f"searching, {int(10 * fraction_done) / 10:.0%} done", seconds_left)

        results = loaded_model.suggest(
            relation,
            top=top,
            max_per_entity=max_per_entity,
            types=types,
            candidates=candidates,
            heads=heads,
            questions=questions,
            avoid=avoid,
            via=via,
            max_degree=max_degree,
            on_progress=show_progress,
        )
    if results.asked < results.plausible:
        stderr_console.print(format_search_note(results.asked, results.plausible))
    if max_per_entity and len(results) < top:
        stderr_console.print(f"Found {len(results):,} of {top:,} suggestions within --max-per-entity {max_per_entity}.")
    if not out:
        stdout_console.print(render_suggestions(results))
        return
    results.save(out, overwrite)
    summary = format_count(len(results), "suggestion")
    if results:
        highest = format_percent(results[0].confidence)
        summary += f", with confidence from {highest} to {format_percent(results[-1].confidence)},"
    print_line(f"Wrote {summary} to {out}.")
    for note in format_confidence_notes(results):
        print_line(note, "yellow")
    if pair_count := sum(suggestion.twin is not None for suggestion in results) // 2:
        pairs = format_count(pair_count, "pair")
        print_line(f"That includes {pairs} of a fact and its equivalent fact; the page has one card for each.")
