"""A command that ends before it has used the template which it started."""


def test_the_template_leaves_no_traceback_after_the_commands_own_error(project):
    script = project.python("""
        from pipeline.host import launch

        template = launch.start_template(launch.create_arena(), gpu="")
        template.ties.channel.close()
        print(template.popen.wait())
    """)
    assert (script.stdout, script.stderr) == ("1\n", "")
