from isn_agent.cli import app

app()
