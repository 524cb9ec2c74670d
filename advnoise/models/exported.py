"""What a module from ``torch.export`` states about its input."""

from torch import Tensor, fx, nn


def static_batch_size(model: nn.Module) -> int | None:
    """The only batch size that the model takes, if it or a part was exported with a fixed one."""
    graphs = (module.graph for module in model.modules() if isinstance(module, fx.GraphModule))
    inputs = (node for graph in graphs for node in graph.nodes if node.op == "placeholder")
    example = next((node.meta.get("val") for node in inputs), None)
    size = example.shape[0] if isinstance(example, Tensor) else None
    return size if isinstance(size, int) else None  # a dynamic one is a SymInt
