"""XLA flags that shorten compilation, for the tests, the notebooks and the tiny benchmarks."""

from importlib.metadata import version

QUICK = "--xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):
    QUICK += " --xla_cpu_use_fusion_emitters=false"  # later versions lack this older code generator

if __name__ == "__main__":
    print(QUICK)
