"""Figure of the cascading parameter randomisation check."""

from collections.abc import Mapping

from fitlight.reporting.plots.style import StyledFigure, shorten_text, use_style


def plot_randomisation(panels: Mapping[str, Mapping[str, Mapping[str, float]]]) -> StyledFigure:
    """Return a figure of each method's rank correlation with its original scores, as layers are randomised.

    Args:
        panels: The correlations, keyed by panel title, then by method, then by the last randomised layer. A method
            whose layers differ from those of the panel's first method is omitted.
    """
    with use_style():
        figure = StyledFigure((2.5 + 3.6 * max(len(panels), 2), 4.5), layout="constrained")
        method_indices: dict[str, int] = {}
        for axes, (title, methods) in zip(
            figure.subplots(1, len(panels), sharey=True, squeeze=False)[0], panels.items(), strict=True
        ):
            layers = list(next(iter(methods.values())))
            for method, correlations in methods.items():
                if list(correlations) == layers:
                    label = "" if method in method_indices else f" {method}"
                    index = method_indices.setdefault(method, len(method_indices))
                    # The colour cycle has 10 entries, so the marker changes after every 10 methods.
                    axes.plot([1, *correlations.values()], "os"[index // 10 % 2] + "-", color=f"C{index}", label=label)
            axes.set_xticks(
                range(len(layers) + 1),
                ["none", *(shorten_text(layer, 20) for layer in layers)],
                rotation=40,
                ha="right",
            )
            axes.axhline(0, color="#999999", linewidth=0.8)
            axes.set(title=title, xlabel="randomised, with all to its left")
        figure.axes[0].set_ylabel("Spearman correlation with the true scores")
        figure.legend(loc="outside right center", frameon=False)
    return figure
