"""The one place where a `Config` becomes objects, and the jobs that workers run with them."""
