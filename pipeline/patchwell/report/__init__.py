"""Showing a dataset to people: in a few facts, as a page of findings, and in pictures.

In reading order:

- `summary`: a dataset's figures as plain values, which `patchwell info --json` prints.
- `facts`: a summary in words, for the terminal, the page and notebooks.
- `findings`: what looks wrong in a dataset. Each is a `finding`. It draws on `class_counts`, `duplicates`,
  `geometry_findings` and `slides`.
- `flips`: the search for flipped labels, and `class_means`: the mean box around points. Only the page reads so much.
- `figures`: pictures of items and samples, and histograms.
- `page`: the HTML file that `patchwell report` writes. `stream.drawing.report_pictures` gives it the pictures.
- `html`: fills in the files in `templates/`, in which users' text stays text.
"""
