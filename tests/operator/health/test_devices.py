from hotseat_operator.health.devices import MARGIN_BYTES, device_of
from hotseat_operator.health.formats.paste import parse

MiB = 2**20


def gpu(number, uuid=None, total="81559 MiB", reserved="<reserved>329 MiB</reserved>", mig="Disabled"):
    return (
        f'<gpu id="00000000:1{number}:00.0"><product_name>NVIDIA H100</product_name>'
        f"<uuid>{uuid or f'GPU-{number:08}-0000-0000-0000-000000000000'}</uuid>"
        f"<mig_mode><current_mig>{mig}</current_mig></mig_mode>"
        f"<fb_memory_usage><total>{total}</total>{reserved}</fb_memory_usage>"
        "<bar1_memory_usage><total>256 MiB</total></bar1_memory_usage></gpu>"
    )


def test_capacity_is_the_total_less_the_drivers_share_and_a_margin():
    listed = [
        gpu(0),
        gpu(1, mig="Enabled"),
        gpu(2, "Unknown Error"),
        gpu(3, total="N/A"),
        gpu(4, reserved=""),
    ]
    sighting = parse(f"<nvidia_smi_log><attached_gpus>5</attached_gpus>{''.join(listed)}</nvidia_smi_log>")
    assert [
        (each.index, each.capacity + MARGIN_BYTES) for each in filter(None, map(device_of, sighting.gpus))
    ] == [
        (0, (81559 - 329) * MiB),
        (4, 81559 * MiB),
    ]
