"""Many runs, and what became of them."""

from dataclasses import dataclass

from coati.config.common import Location
from coati.options import Options, option, positional


@dataclass(frozen=True, kw_only=True)
class ReportConfig(Options):
    """Curves, samples and findings of runs, in one HTML file."""

    runs: tuple[Location, ...] = positional("the --save_path of a run, or a folder that holds runs", "DIR")
    output: Location = option("report.html", "the page, or a .png file for the curves alone")
    metrics: str | None = option(None, "draw only these, such as reward,kl,reward_vs_kl (default: the usual ones)")
