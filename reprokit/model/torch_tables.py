"""The tables of torch's that programs patch."""

LOWERINGS = "torch._inductor.lowering.lowerings"
# Once they are imported, torch takes nothing out of these and replaces nothing in them.
OPERATOR_TABLES = (LOWERINGS, "torch._inductor.decomposition.decompositions", "torch._decomp.decomposition_table")
PACKAGES_WITH_TABLES = ("torch._inductor", "torch._decomp", "torch._subclasses")
GENERATED_MODULES = "torch._inductor.runtime.compile_tasks."  # Inductor's output, which no import finds
# What these functions do is read from the tables.
TABLE_WRITERS = ("register_lowering", "register_decomposition")

Signatures = dict[str, dict[str, str]]  # of each operator's entry, by table
