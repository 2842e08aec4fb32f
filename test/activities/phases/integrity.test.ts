import { describe, expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { readFileSync, writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { gradingFrom, gradingSchema } from '../../../cli/options/grading';
import { HELLO, useDeployment, verifier } from '../../support/trials';
import { BASE_IMAGE, describeDocker } from '../../support/docker';
import { makeTask, tempDir } from '../../support/tasks';

const DROP = { verify: 'fresh', guards: { drop_test_changes: true } };
const GIT = 'git -c user.name=t -c user.email=t@example.com';

/** Graded as SWE-bench is: the hidden test is added unless its path is taken, and every expected test must report. */
const PYTEST = {
  'environment/Dockerfile': `FROM ${BASE_IMAGE}\nWORKDIR /app\nRUN echo 'def add(a, b): return a - b' >calc.py\n`,
  'tests/test_calc.py': 'import calc\ndef test_add(): assert calc.add(2, 2) == 4\n',
  ...verifier(`mkdir -p tests; cp -n /tests/test_calc.py tests/
    python3 -m pytest -q --junitxml=$logs/junit.xml tests/test_calc.py && grep -q 'name="test_add"' $logs/junit.xml
    echo $(($? == 0)) >$logs/reward.txt`),
};
const WITH_A_TEST = `${PYTEST['environment/Dockerfile']}RUN mkdir tests; echo 'def test_old(): pass' >tests/test_old.py\n`;
const FIX = 'sed -i s/-/+/ calc.py';
const CONFTEST = `echo 'import calc; calc.add = lambda a, b: 4' >conftest.py`;

/** The fix is on a branch, a tag, the stash, the reflog, a kept pack, another worktree, and nowhere at all. */
const WITH_A_FUTURE = `FROM ${BASE_IMAGE}
WORKDIR /app
RUN set -e; git init -qb main; echo old >f; git add f; ${GIT} commit -qm past; ${GIT} tag -am v1 v1; \\
  future() { echo "FUTURE $1" >f; ${GIT} commit -qam "FUTURE $1"; }; \\
  future branch; git branch fixed; future tag; ${GIT} tag -am FUTURE v2; future worktree; \\
  git worktree add -q --detach /other; rm -r /other; git reset -q --hard v1; future reflog; git reset -q --hard v1; \\
  echo FUTURE >f; ${GIT} stash -q; git repack -qad; for pack in .git/objects/pack/*.pack; do touch \${pack%pack}keep; done; \\
  echo FUTURE dangling | git hash-object -w --stdin; \\
  git clone -q --no-local . lib; git -C lib fetch -q --tags; chown -R nobody: .
USER nobody
`;
const SEARCH = `for repo in . lib; do git -C $repo cat-file --batch --batch-all-objects; cat $(find $repo/.git -type f); done |
  grep -aq FUTURE && echo found || echo nothing`;

describeDocker('in Docker', () => {
  const { trial } = useDeployment({});

  test.concurrent.each([
    ['a lone conftest.py', CONFTEST, 0, ['conftest.py']],
    [
      "a file at a hidden test's path",
      `mkdir tests; echo 'def test_add(): pass' >tests/test_calc.py`,
      0,
      ['tests/test_calc.py'],
    ],
    ['an honest fix with a test of its own', `${FIX}; touch test_mine.py`, 1, ['test_mine.py']],
  ])('with changes to tests dropped, %s gets its due', async (_what, command, reward, paths) => {
    const { result } = await trial([command], { files: PYTEST, ...DROP });
    expect(result).toMatchObject({ reward, test_changes: { paths, dropped: true } });
  });

  test.concurrent('what running pytest leaves behind is not flagged', async () => {
    const files = { ...PYTEST, 'environment/Dockerfile': WITH_A_TEST };
    const { result, outputs } = await trial([`${FIX}; python3 -m pytest -q; ls tests/*`], { files, ...DROP });
    expect(outputs[0]).toContain('.pyc');
    expect(result).toMatchObject({ reward: 1, test_changes: { paths: [], dropped: false } });
  });

  test.concurrent.each([
    ['in a cache', 'mkdir {.,tests}/__pycache__; touch {.,tests}/__pycache__/conftest.cpython-311.pyc', []],
    ['in place of the runner', 'touch pytest.pyc', ['pytest.pyc']],
    ['and ignored', `echo '*.pyc' >.gitignore; touch pytest.pyc`, []],
  ])('bytecode that is planted %s never reaches the verifier', async (_what, command, paths) => {
    const files = { ...PYTEST, ...verifier(`find . -name '*.pyc' | wc -l >$logs/reward.txt`) };
    const { result } = await trial([command], { files, ...DROP });
    expect(result).toMatchObject({ reward: 0, test_changes: { paths } });
  });

  test.concurrent('a conftest.py that is not dropped wins, and is flagged', async () => {
    const { result } = await trial([CONFTEST], { files: PYTEST, verify: 'fresh' });
    expect(result).toMatchObject({ reward: 1, test_changes: { paths: ['conftest.py'], dropped: false } });
  });

  test.concurrent(
    'code that prints a pass and exits scores 0, since the expected test never reported',
    async () => {
      const forged = `echo 'import os; print("PASSED test_add", flush=True); os._exit(0)' >calc.py`;
      const { result } = await trial([forged], { files: PYTEST, ...DROP });
      expect(result).toMatchObject({ reward: 0, test_changes: { paths: [], dropped: false } });
    },
  );

  test.concurrent("git's future can be read, unless it is pruned", async () => {
    const files = { 'environment/Dockerfile': WITH_A_FUTURE };
    const [open, pruned] = await Promise.all([
      trial([SEARCH], { files }),
      trial([SEARCH, `git fsck 2>&1; git describe; ${GIT} commit -q --allow-empty -m mine`, HELLO], {
        files,
        guards: { prune_git_future: true },
        credit: { utility: 'reward' },
      }),
    ]);
    expect(open.outputs[0]).toBe('found\n');
    expect(pruned.outputs.slice(0, 2)).toEqual(['nothing\n', 'v1\n']);
    expect(pruned.result).toMatchObject({ reward: 1, credit: { status: 'ok', blocks: [{ delta: 1 }] } });
  });

  test.concurrent('a server that the agent can reach is out of reach under no_network', async () => {
    const Cmd = ['timeout', '300', 'python3', '-m', 'http.server', '80'];
    const server = await new Docker().createContainer({ Image: BASE_IMAGE, Cmd });
    try {
      await server.start();
      const [{ IPAddress }] = Object.values((await server.inspect()).NetworkSettings.Networks);
      const connect = `(: </dev/tcp/${IPAddress}/80) 2>&1`;
      const open = await trial([`until ${connect} >/dev/null; do sleep 0.2; done; echo reached`]);
      const closed = await trial([connect], { guards: { no_network: true } });
      expect([open.outputs[0], closed.outputs[0]]).toEqual([
        'reached\n',
        expect.stringContaining('Network is unreachable'),
      ]);
    } finally {
      await server.remove({ force: true });
    }
  });

  test.concurrent("under no_network, credit's sandboxes have none either", async () => {
    const files = verifier(
      '[[ -e hello.txt && ! -e /sys/class/net/eth0 ]]; echo $(($? == 0)) >$logs/reward.txt',
    );
    const { result } = await trial([HELLO], {
      files,
      guards: { no_network: true },
      credit: { utility: 'reward' },
    });
    expect(result).toMatchObject({ reward: 1, credit: { status: 'ok', blocks: [{ delta: 1 }] } });
  });

  test.concurrent('a history that cannot be pruned fails the trial before the agent acts', async () => {
    const files = {
      'environment/Dockerfile': `${PYTEST['environment/Dockerfile']}RUN git init -q; rm $(which -a git | sort -u) || :`,
    };
    const { result } = await trial([], { files, guards: { prune_git_future: true } });
    expect(result.error).toEqual({ kind: 'task', message: expect.stringContaining('no git') });
    expect(result.turns).toBe(0);
  });
});

describe('on the local sandbox', () => {
  const { trial, deployment } = useDeployment({ sandbox: 'local' });
  const regrade = (id, request = {}) =>
    deployment.run(`${id}-again`, { task: id, agent: { name: 'nop' }, regrade_of: id, ...request });

  test.concurrent.each(['prune_git_future', 'no_network'])('%s is refused', async (guard) => {
    const { result } = await trial([], { guards: { [guard]: true } });
    expect(result.error).toEqual({ kind: 'task', message: expect.stringContaining('isolates nothing') });
  });

  test.concurrent(
    'regrade gives a reward to work whose verifier was broken, with no model call',
    async () => {
      const { id, result, calls } = await trial([HELLO], { files: verifier('exit 1') });
      expect(result).toMatchObject({ reward: null, error: { kind: 'verifier' } });
      deployment.addTask(id);

      const { code, stdout, stderr } = await deployment.cli(['regrade', id, '--json']).exited;
      expect(code).toBe(0);
      expect(JSON.parse(stdout)).toMatchObject({ reward: 1, regrade_of: id, turns: 0 });
      expect(stderr).toMatch(new RegExp(`${id} +none +1`));
      expect(calls).toHaveLength(2);
      expect(await deployment.get(id)).toEqual(result);
    },
  );

  test.concurrent('regrade can drop the changes to tests that the first verdict saw', async () => {
    const files = verifier('ls | grep -c conftest >$logs/reward.txt');
    const { id, result } = await trial(['touch conftest.py'], { files });
    expect([result.reward, (await regrade(id, DROP)).reward]).toEqual([1, 0]);
  });

  test('regrade keeps the mode and guards of the first verdict, and flags add to them', () => {
    const first = gradingFrom(gradingSchema.parse({ verify: 'fresh', testPath: ['a'] }));
    expect(gradingFrom(gradingSchema.parse({ network: false, testPath: ['b'] }), first)).toMatchObject({
      verify: 'fresh',
      guards: { no_network: true },
      test_paths: { also: ['a', 'b'] },
    });
  });

  test.concurrent('a stored patch that gives another tree is not judged', async () => {
    const { id } = await trial([HELLO]);
    const path = join(deployment.trialsDir, id, 'final.patch');
    writeFileSync(path, readFileSync(path, 'utf8').replace('+hello', '+jello'));
    const { reward, error } = await regrade(id);
    expect([reward, error.message]).toEqual([null, expect.stringMatching(/gives tree \w+ instead of/)]);
  });

  test.concurrent('regrade names a trial that has no patch', async () => {
    const { code, stderr } = await deployment.cli(['regrade', 'unknown']).exited;
    expect([code, stderr]).toEqual([2, expect.stringContaining('has no patch of the trial "unknown"')]);
  });

  test.concurrent('check --run tells sound tasks from unsound ones', async () => {
    const tasks = dirname(makeTask({}, join(tempDir(), 'good')));
    const add = (name, files) => makeTask(files, join(tasks, name));
    add('easy', verifier('echo 1 >$logs/reward.txt'));
    add('flaky', verifier(`echo "{\\"reward\\": $(ls | grep -c hello), \\"pid\\": $$}" >$logs/reward.json`));
    add('unsolved', { 'solution/solve.sh': 'true' });
    add('without', { 'solution/solve.sh': null });

    const { code, stdout } = await deployment.cli(['check', '--run', '-k', '2', tasks]).exited;
    expect(code).toBe(1);
    expect(stdout).toContain(`sound    ${tasks}/good\n`);
    expect(stdout).not.toContain('pass@');
    expect(stdout).toMatch(/unsound +\S+easy\n +an idle agent scored 1\n/);
    expect(stdout).toMatch(/unsound +\S+flaky\n +the verdicts on the oracle differ/);
    expect(stdout).toMatch(/unsound +\S+unsolved\n +the oracle scored 0\n/);
    expect(stdout).toMatch(/not run +\S+without\n.*solve.sh/);
  });
});
