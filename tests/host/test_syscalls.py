def test_a_python_without_the_newer_system_calls_runs_with_many_files_open(project, engine):
    project.write(
        "old/sitecustomize.py",
        "import fcntl, os, signal\n"
        "for module, name in ((os, 'memfd_create'), (os, 'pidfd_open'), (os, 'eventfd'),\n"
        "        (signal, 'pidfd_send_signal'), (fcntl, 'F_OFD_SETLK')):\n"
        "    vars(module).pop(name, None)\n",
    )
    project.environment["PYTHONPATH"] += f":{project.folder}/old"
    project.python("""
        import os, resource, pipeline

        assert not hasattr(os, "memfd_create")
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
        held = [os.open("/dev/null", os.O_RDONLY) for _ in range(1100)]
        assert pipeline.run(pipeline.Job, [{"id": 1}]).stored == 1
    """)
