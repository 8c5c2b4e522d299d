"""Many runs, and what became of them."""

from dataclasses import dataclass

from coati.config.common import Location
from coati.config.options import Options, option, positional


@dataclass(frozen=True, kw_only=True)
class ReportConfig(Options):
    """Curves, samples and findings of runs, in one HTML file."""

    runs: tuple[Location, ...] = positional("the --save_path of a run, or a folder that holds runs", "DIR")
    output: Location = option("report.html", "the page, or a .png file for the curves alone")
    metrics: str | None = option(None, "draw only these, such as reward,kl,reward_vs_kl (default: the usual ones)")
    watch: bool = option(False, "keep the page up to date, also in an open browser, until the run ends or Ctrl-C")


@dataclass(frozen=True, kw_only=True)
class SweepConfig(Options):
    """Run a YAML file's settings on several seeds, here or on Slurm, and report on them."""

    file: str = positional("a YAML file with command, settings, variants, grid and seeds")
    save_path: Location | None = option(None, "the folder for the runs and their report (default: runs/<file's name>)")
    workers: int | None = option(None, "most runs at a time (default: 1, and on Slurm no limit)", least=1)
    slurm: bool = option(False, "write a Slurm array job and submit it")
    slurm_template: Location | None = option(None, "your own job script, with {{array}} and {{run}}; implies --slurm")
    dry_run: bool = option(False, "print the commands, or the job script, and start nothing")
