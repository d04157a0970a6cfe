# T5: data and tensor parallelism. Choose a tp that divides the number of heads.
mesh: {dp: 2, tp: 2}

parallel: {data: dp, tensor: tp}
