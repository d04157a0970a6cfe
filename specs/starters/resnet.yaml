# ResNet, or any other image model: data parallelism.
mesh: {dp: 2}

parallel: {data: dp}
