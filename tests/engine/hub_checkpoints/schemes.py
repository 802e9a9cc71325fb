"""What each quantizer stores for a matrix of n outputs and k inputs: a type and a shape, by name."""

_SCALAR = ("F32", ())


def fp8_blocks(n, k):
    return {"weight": ("F8_E4M3", (n, k)), "weight_scale_inv": ("BF16", (-(-n // 128), -(-k // 128)))}


def fp8_channels(n, k):
    return {"weight": ("F8_E4M3", (n, k)), "weight_scale": ("BF16", (n, 1))}


def mistral_fp8(n, k):
    return {"weight": ("F8_E4M3", (n, k)), "weight_scale_inv": ("BF16", ()), "activation_scale": ("BF16", ())}


def modelopt_fp8(n, k):
    return {"weight": ("F8_E4M3", (n, k)), "weight_scale": _SCALAR, "input_scale": _SCALAR}


def modelopt_nvfp4(n, k):
    codes = {"weight": ("U8", (n, k // 2)), "weight_scale": ("F8_E4M3", (n, k // 16))}
    return codes | {"weight_scale_2": _SCALAR, "input_scale": _SCALAR}


def compressed_nvfp4(n, k):
    codes = {"weight_packed": ("U8", (n, k // 2)), "weight_scale": ("F8_E4M3", (n, k // 16))}
    return codes | dict.fromkeys(("weight_global_scale", "input_global_scale"), ("F32", (1,)))


def compressed_int4(n, k):
    return {
        "weight_packed": ("I32", (n, k // 8)),
        "weight_scale": ("BF16", (n, k // 128)),
        "weight_zero_point": ("I32", (n // 8, k // 128)),
        "weight_shape": ("I64", (2,)),
    }


def awq(n, k):
    return {
        "qweight": ("I32", (k, n // 8)),
        "qzeros": ("I32", (k // 128, n // 8)),
        "scales": ("F16", (k // 128, n)),
    }


def gptq(n, k):
    return awq(n, k) | {"qweight": ("I32", (k // 8, n)), "g_idx": ("I32", (k,))}


def mxfp4(experts, k, n):
    """These are added to the name of gpt-oss's stacked experts, which 16 bits store transposed."""
    return {"_blocks": ("U8", (experts, n, k // 32, 16)), "_scales": ("U8", (experts, n, k // 32))}
