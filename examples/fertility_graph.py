"""Draw the README's image, fertility-graph.png. It needs Matplotlib, and statsmodels for the data.

Data: The World Bank, World Development Indicators, "Fertility rate, total (births per woman)".
"""

import matplotlib.pyplot as plt
from statsmodels.datasets import fertility

import mrmtl_cvx as mr

COUNTRIES = [
    *("Algeria", "Australia", "Brazil", "Canada", "Chad", "Colombia", "France", "India", "Italy", "Japan"),
    *("Jordan", "Kenya", "Libya", "Mali", "Mexico", "Niger", "Nigeria", "Oman", "Peru", "Spain", "Sweden"),
    *("Turkey", "Uganda", "Zimbabwe"),
]

rates = fertility.load().data.set_index("Country Name").loc[COUNTRIES, "1960":"2010"].T
years = rates.index.astype(int).to_numpy()
# A level in 1960, and a change over each decade.
X = ((years[:, None] - range(1950, 2010, 10)) / 10).clip(0, 1)
fit = mr.solve(mr.Problem.from_shared(X, rates, C=10, gamma=0.1, gamma0=0.1))

figure, (curves_ax, graph_ax) = plt.subplots(
    1, 2, figsize=(10, 4.6), width_ratios=(1, 1.25), layout="constrained"
)
mr.plot.task_graph(fit, graph_ax)
for index, component in enumerate(fit.edges.components()):
    curves_ax.plot(
        years, rates[list(component)], color=f"C{index}" if len(component) > 1 else "0.6", linewidth=1.2
    )
curves_ax.set(title="One task per country", xlabel="year", ylabel="births per woman")
curves_ax.spines[["top", "right"]].set_visible(False)
figure.savefig("fertility-graph.png", dpi=100)
