"""Each module has an `add_routes(app, service)`, and joins the server in `app.py`."""
