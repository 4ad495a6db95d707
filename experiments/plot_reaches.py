"""Draw the README's picture, docs/reaches.png, from the example recordings."""

from pathlib import Path

import fastpirl as fp
from fastpirl.plots.common import DEMO_COLOR, PLAN_COLOR, create_figure, save_figure
from fastpirl.plots.movements import draw_obstacles

ROOT = Path(__file__).parent.parent

if __name__ == "__main__":
    demos, recorded_obstacles, moved_obstacles = (
        read(ROOT / f"data/{name}.csv")
        for read, name in [
            (fp.read_demos, "reaches"),
            (fp.read_obstacles, "obstacles"),
            (fp.read_obstacles, "moved"),
        ]
    )
    fit = fp.learn(fp.Problem.from_demos(demos, obstacles=recorded_obstacles), demos)
    plan = fit.plan([0, 0], [1, 0], obstacles=moved_obstacles)
    figure = create_figure(10, 3.2)
    demo_axes, plan_axes = figure.subplots(1, 2, sharey=True, subplot_kw={"aspect": "equal"})
    for demo in demos:
        demo_axes.plot(*demo.positions.T, color=DEMO_COLOR, linewidth=1)
    draw_obstacles(demo_axes, fit.problem, plan.path)
    draw_obstacles(plan_axes, plan.problem, plan.path)
    plan_axes.plot(
        *fit.plan([0, 0], [1, 0]).path.T, ":", color=DEMO_COLOR, label="in the recorded scene"
    )
    plan_axes.plot(*plan.path.T, color=PLAN_COLOR, linewidth=2, label="with the box moved")
    demo_axes.set_title("Twelve recordings")
    plan_axes.set_title("Plans under the learned cost")
    plan_axes.legend(loc="lower center", fontsize=8)
    save_figure(figure, ROOT / "docs/reaches.png")
