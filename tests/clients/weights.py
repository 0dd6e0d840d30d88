"""A module's weights as a few numbers, for jobs to print."""


def summary(module, prefix="weights"):
    """Two sums for each parameter. One depends on the order of its elements."""
    found = {}
    for name, parameter in module.named_parameters():
        values = parameter.detach().double().flatten()
        found[f"{prefix}/{name}/size"] = values.abs().sum().item()
        found[f"{prefix}/{name}/order"] = values.cumsum(0).mean().item()
    return found
