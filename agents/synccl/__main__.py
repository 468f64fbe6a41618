from synccl.cli.main import app

app(prog_name="synccl")
