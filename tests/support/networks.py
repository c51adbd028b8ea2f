"""Small networks with the structure of real ones."""

from .graph import Graph


def small_resnet(batch="batch", size=32, width=8, blocks=(2, 1), classes=10, seed=0):
    """ResNet-50's stem, bottlenecks and head, from "input" to "output"; `blocks` counts each stage's."""
    g = Graph(seed=seed)

    def layer(x, channels, filters, kernel, stride=1):
        x = g.conv(x, channels, filters, kernel, bias=False, strides=[stride] * 2, pads=[kernel // 2] * 4)
        return g.batch_norm(x, filters)

    x = g.Relu(layer(g.input("input", [batch, 3, size, size]), 3, width, 7, 2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = width
    for stage, count in enumerate(blocks):
        inner = width << stage
        for block in range(count):
            stride = 2 if stage and not block else 1
            y = g.Relu(layer(x, channels, inner, 1))
            y = g.Relu(layer(y, inner, inner, 3, stride))
            y = layer(y, inner, 4 * inner, 1)
            x = g.Relu(g.Add(y, x if block else layer(x, channels, 4 * inner, 1, stride)))
            channels = 4 * inner
    g.output(g.linear(g.Flatten(g.GlobalAveragePool(x)), channels, classes), "output")
    return g
