"""The errors that Karpenko and Ovchinnikov published (DOI 10.18698/0236-3933-2021-1-102-119)."""

_NETWORKS = ("alexnet", "vgg19", "resnet152", "densenet161", "googlenet", "mobilenet_v2")

# Top-1 and top-5 error in %, by the network that the noise was made for. None is the clean error.
# The paper heads its Table 3 the other way round, but only this reading agrees with its text.
_ERRORS = {
    None: ((43.4, 20.9), (27.6, 9.1), (21.7, 5.9), (22.4, 6.2), (30.2, 10.5), (28.1, 9.7)),
    "alexnet": ((98.7, 96.2), (79.4, 61.6), (36.5, 15.8), (35.8, 15.4), (48.4, 24.8), (56.1, 32.2)),
    "vgg19": ((81.1, 61.7), (98.3, 95.7), (34.9, 14.5), (35.0, 14.8), (45.5, 22.4), (54.0, 29.8)),
    "resnet152": (
        (78.7, 58.1),
        (74.7, 54.9),
        (71.9, 54.4),
        (43.9, 23.7),
        (52.3, 29.0),
        (60.4, 37.8),
    ),
    "densenet161": (
        (79.8, 60.1),
        (77.6, 59.2),
        (43.7, 22.6),
        (66.9, 48.9),
        (51.1, 27.9),
        (59.9, 36.7),
    ),
    "googlenet": (
        (78.5, 57.8),
        (74.3, 54.8),
        (40.8, 20.1),
        (38.6, 18.4),
        (80.0, 63.6),
        (57.9, 35.0),
    ),
    "mobilenet_v2": (
        (75.5, 53.5),
        (67.9, 45.7),
        (32.9, 13.3),
        (34.0, 14.3),
        (43.5, 20.6),
        (87.4, 74.4),
    ),
}


def published_error(source: str | None, target: str) -> dict[int, float]:
    """Top-k error in % by k, or nothing if the paper does not give this pair."""
    if source not in _ERRORS or target not in _NETWORKS:
        return {}
    return dict(zip((1, 5), _ERRORS[source][_NETWORKS.index(target)], strict=True))
