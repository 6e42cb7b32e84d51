"""The values and maths that every other package shares. Nothing here knows of files or datasets.

- Where things lie: `space` and `units`.
- Content: `kinds` (what an item can hold), `mask_reading`, `statistics` and `quantiles`.
- Talking to the user: `arguments`, `limits`, `messages`, `diagnostics` and `progress`.
- Python's side: `arrays` (type names), `compiled` (numba kernels), its `compiler`, and `lazy`.
"""
