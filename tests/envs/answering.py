"""Looking inside one episode of an environment that scores a written answer."""


def outcome_of(env, task, *turns, cut_off=False):
    with env.open(task) as session:
        for turn in turns:
            session.step(turn, cut_off=cut_off)
        return session.finish()


def prompt_of(env, task):
    with env.open(task) as session:
        return session.prompt
