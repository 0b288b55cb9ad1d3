"""The legend of a series' heatmap, shared by the figures and the page."""

from typing import NamedTuple

from fitlight.reporting.text.attribution import get_prediction_noun
from fitlight.results.data import ResultData


class ColourLegend(NamedTuple):
    """A heatmap's title and the description of its colours. The field names are keys of the page's JSON."""

    title: str
    colours: str
    is_direction: bool
    """Whether the colour map is red and blue, rather than purple and green."""


def build_colour_legend(result: ResultData, output: int, is_direction: bool = False) -> ColourLegend:
    """Return the legend for the scores of `output`, or with `is_direction`, for its `direction` array."""
    schema = result.schema
    direction_colours = f"red raises the {get_prediction_noun(schema, output)}, blue lowers it"
    if is_direction:
        return ColourLegend("Direction, against what was expected", direction_colours, True)
    title = f"Scores by {result.method}"
    if len(schema.outputs) > 1:
        combined = "each step's likeliest class" if result.signed and schema.task == "multiclass" else "all outputs"
        title += f", for {schema.outputs[output] if result.output_scores_name else combined}"
    if result.has_directions:
        return ColourLegend(title, direction_colours, True)
    if "direction" in result:
        unit = "normalised" if result.attrs.get("normalize") else "nats"
        return ColourLegend(title, f"purple explains the step, green misleads on its own ({unit})", False)
    return ColourLegend(title, "darker purple matters more", False)
