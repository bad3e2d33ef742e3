def write_report(path, results):
    pass
