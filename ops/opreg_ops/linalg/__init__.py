"""Linear algebra on stacks of matrices.

Six optional primitives carry the family: `lu_solve`, `lu_slogdet`, `cholesky_lower`,
`householder_qr`, `hermitian_eig` and `thin_svd`. Each takes single or double precision, real or
complex, has one right answer, and never raises on account of its values. The composites over them
widen other dtypes, and refuse bad matrices.
"""
