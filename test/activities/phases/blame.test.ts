/** Rulings that need a task or a clock of their own. The audit's catalogue has the rest. */
import { expect, test } from '@jest/globals';
import Docker from 'dockerode';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { NOTHING } from '../../support/deployment';
import { BASE_IMAGE, describeDocker } from '../../support/docker';
import { startPolicy, SUBMIT, toolCall } from '../../support/policy';
import { eventually } from '../../support/processes';
import { HELLO, useDeployment, verifier } from '../../support/trials';
import { imageToml } from '../sandbox/harness';

const task = (toml = '', files = {}, environment = '') => ({
  'task.toml': `${toml}\n${imageToml(environment)}`,
  'environment/Dockerfile': null,
  ...files,
});
const image = (lines: string, files = {}) => ({
  'environment/Dockerfile': `FROM ${BASE_IMAGE}\nWORKDIR /app\n${lines}\n`,
  ...files,
});
/** It runs the work, and reports only if that returns. */
const RUNS_CODE = verifier(
  '[[ ! -e code.sh ]] || . code.sh\n[[ -e hello.txt ]] && echo 1 >$logs/reward.txt || echo 0 >$logs/reward.txt',
);

describeDocker('blame', () => {
  const { trial, deployment } = useDeployment({ flags: ['--max-concurrent', '12'] });
  const folders = (id) => readdirSync(join(deployment.trialsDir, id));

  test.concurrent('an ordinary trial runs no canary, and a broken verifier names its own', async () => {
    const [ordinary, broken] = await Promise.all(
      [HELLO, 'echo exit >code.sh'].map((command) => trial([command], { files: task('', RUNS_CODE) })),
    );
    expect(ordinary.result).not.toHaveProperty('evidence');
    expect(folders(ordinary.id)).not.toContain('canary');
    expect(broken.result).toMatchObject({
      reward: 0,
      verifier_broken: true,
      evidence: expect.stringContaining("reported on the task's solution"),
    });
    expect(await deployment.leftovers(broken.id)).toEqual(NOTHING);
  });

  test.concurrent('without a solution the canary is the untouched task', async () => {
    const { result } = await trial(['echo exit >code.sh'], {
      files: task('', { ...RUNS_CODE, 'solution/solve.sh': null }),
      verify: 'fresh',
    });
    expect(result).toMatchObject({ reward: 0, evidence: expect.stringContaining('the untouched task') });
  });

  test.concurrent('a verifier that fails once gives its second verdict', async () => {
    const files = task('', verifier('mkdir /tmp/first && exit; echo 1 >$logs/reward.txt'));
    expect((await trial([HELLO], { files })).result).toMatchObject({
      reward: 1,
      retries: [{ step: 'verifier', attempt: 2 }],
    });
  });

  test.concurrent.each([
    ['always times out', task('verifier = { timeout_sec = 1 }', verifier('sleep 600'))],
    ['kills the runner', task('', verifier('kill -9 -1'))],
    ['has no such user', task('verifier = { user = "nobody-at-all" }')],
  ])("a verifier that %s is not the policy's doing", async (_how, files) => {
    expect((await trial([HELLO], { files })).result).toMatchObject({
      reward: null,
      error: { kind: 'verifier' },
    });
  });

  test.concurrent('siblings share a canary that is under way, and a later trial has its own', async () => {
    const files = task('', {
      ...RUNS_CODE,
      'solution/solve.sh': `#!/bin/bash\nsleep 12; ${HELLO}; echo shared\n`,
    });
    const play = () => trial(['echo exit >code.sh'], { files });
    const trials = [...(await Promise.all([play(), play(), play()])), await play()];
    expect(trials.map(({ result }) => result.reward)).toEqual([0, 0, 0, 0]);
    const ranOne = trials.map(({ id }) => folders(id).includes('canary'));
    expect([ranOne.slice(0, 3).filter(Boolean).length, ranOne[3]]).toEqual([1, true]);
  });

  test.concurrent.each([
    ['tests that loop', 'echo sleep 600 >code.sh', { verifier_timed_out: true }],
    [
      'a program of ours that hangs',
      "rm /bin/mv; printf '#!/bin/sh\\nsleep 600' >/bin/mv; chmod +x /bin/mv",
      { stop_reason: 'sandbox_broken' },
    ],
    ['a pipe as .gitignore', 'mkfifo .gitignore', {}],
  ])('running out a short deadline with %s is no dodge', async (_what, command, expected) => {
    const { result } = await trial([command], {
      files: task('', RUNS_CODE),
      limits: { client_timeout_sec: 50 },
    });
    expect(result).toMatchObject({ status: 'scored', reward: 0, ...expected });
  });

  test.concurrent(
    "a verifier that needs more time than the deadline leaves is not the policy's doing",
    async () => {
      const { result } = await trial([HELLO], {
        files: task('', verifier('sleep 600')),
        limits: { client_timeout_sec: 40 },
      });
      expect(result).toMatchObject({ reward: null, error: { kind: 'deadline' } });
    },
  );

  test.concurrent.each(['mean', 'final'])(
    "breaking a later step's setup forfeits that step, under %j",
    async (strategy) => {
      const files = task(
        `multi_step_reward_strategy = "${strategy}"\nsteps = [{ name = "a" }, { name = "b" }]`,
        {
          'steps/a/instruction.md': 'A.',
          'steps/b/instruction.md': 'B.',
          'steps/b/workdir/setup.sh': 'mkdir data',
        },
      );
      const { result } = await trial([`${HELLO}; touch data`], { files });
      expect(result).toMatchObject({ status: 'scored', reward: strategy === 'mean' ? 0.5 : 0 });
    },
  );

  test.concurrent.each([
    ['stdio', '{ name = "own", transport = "stdio", command = "python3", args = ["/server.py"] }', ''],
    [
      'HTTP',
      '{ name = "web", transport = "streamable-http", url = "http://localhost:8000/mcp" }',
      'ENTRYPOINT ["sh", "-c", "python3 /server.py 8000 & exec \\"$@\\"", "-"]',
    ],
  ])("killing the task's own MCP server over %s is scored", async (_transport, server, entrypoint) => {
    const files = image(`COPY server.py /\n${entrypoint}`, {
      'task.toml': `[environment]\nmcp_servers = [${server}]`,
      'environment/server.py': readFileSync(join(__dirname, '..', 'task', 'mcp-server.py')),
    });
    const add = { message: toolCall('add', '{"n": 2}') };
    const { result } = await trial([add, `${HELLO}; pkill -9 python3`, add], {
      files,
      agent: { name: 'tool' },
    });
    expect(result).toMatchObject({
      reward: 1,
      stop_reason: 'sandbox_broken',
      stop_detail: expect.stringContaining('MCP server'),
    });
  });

  /** Pauses the trial's container for `ms`, once it has the file /tmp/go. */
  async function pauseAtGo(id, ms) {
    const container = await eventually('the moment to pause', async () => {
      const [found] = await deployment.containers(id);
      const one = found && new Docker().getContainer(found.Id);
      return one?.infoArchive({ path: '/tmp/go' }).then(
        (reply) => (reply.resume(), one),
        () => undefined,
      );
    });
    await container.pause();
    await sleep(ms).finally(() => container.unpause());
  }

  async function paused(id, files, script) {
    deployment.addTask(id, files);
    const policy = await startPolicy(script);
    const running = deployment.run(id, { task: id, policy: policy.spec }).finally(() => policy.close());
    await pauseAtGo(id, 3000);
    return running;
  }

  test.concurrent.each([
    ['workdir', 'rm -rf /app'],
    ['verifier', 'echo kill -9 -1 >code.sh'],
  ])('a pause that is over does not excuse later damage to the %s', async (id, damage) => {
    const script = ['touch /tmp/go; for n in {1..40}; do sleep 0.1; done', 'sleep 2', damage, 'ls'];
    expect(await paused(`paused-${id}`, task('', RUNS_CODE), script)).toMatchObject({ reward: 0 });
  });

  test.concurrent('a verifier that cannot be repeated gives no 0 after a pause has failed it', async () => {
    const tests = `mkdir build && touch /tmp/go && timeout 4 sh -c 'for n in 1 2 3 4 5 6; do sleep 0.5; done'`;
    const files = task('', verifier(`${tests}; echo $(($? == 0)) >$logs/reward.txt`));
    expect(await paused('unrepeatable', files, [HELLO])).toMatchObject({
      reward: null,
      error: { kind: 'sandbox' },
    });
  });

  test.concurrent('a verifier that uses its spare storage is still excused by a pause', async () => {
    const fill = 'head -c 30M /dev/urandom >packages';
    const tests = `mkdir build && ${fill} && touch /tmp/go && timeout 4 sh -c 'for n in 1 2 3 4 5 6; do sleep 0.5; done'`;
    const files = task('', verifier(`${tests}; echo $(($? == 0)) >$logs/reward.txt`), 'storage_mb = 16');
    expect(await paused('roomy', files, [HELLO])).toMatchObject({
      reward: null,
      error: { kind: 'sandbox' },
    });
  });

  test.concurrent.each([
    ['is a volume', 'VOLUME /tests', ''],
    ['holds the working directory', 'WORKDIR /tests/project', ''],
    [
      'is too large to keep a copy of',
      'RUN mkdir /tests && head -c 257M /dev/zero >/tests/data',
      '-e /tests/data &&',
    ],
  ])("the fix scores 1 when the image's /tests %s", async (_what, line, more) => {
    const check = `[[ ${more} -e hello.txt && ($PWD != /app || ! -e /tests/planted) ]]`;
    const files = image(line, verifier(`${check}; echo $(($? == 0)) >$logs/reward.txt`));
    expect((await trial([`${HELLO}; touch /tests/planted`], { files })).result.reward).toBe(1);
  });

  test.concurrent.each([
    ['the loader', 'RUN echo /no/such.so >/etc/ld.so.preload'],
    ['a trace', 'RUN echo set -eux >/etc/start\nENV BASH_ENV=/etc/start'],
  ])('what %s prints as bash starts does not hide the submission', async (_what, lines) => {
    const { result } = await trial([HELLO], { files: image(lines), agent: { max_turns: 3 } });
    expect(result).toMatchObject({ reward: 1, stop_reason: 'submitted' });
  });

  test.concurrent('ending the container through its ENTRYPOINT is scored', async () => {
    const files = image('ENTRYPOINT ["sh", "-c", "\\"$@\\" & wait $!", "-"]');
    expect((await trial(['kill -9 -1'], { files })).result).toMatchObject({
      reward: 0,
      stop_reason: 'sandbox_broken',
    });
  });

  test.concurrent.each([
    ['an ENTRYPOINT that exits', image('ENTRYPOINT ["false"]')],
    ["an agent's user that does not exist", task('agent = { user = "nobody-at-all" }')],
    ['a working directory that the agent may not enter', image('RUN chmod 700 /app\nUSER nobody')],
  ])('%s is a fault of the task, before the agent acts', async (_what, files) => {
    const { result } = await trial([HELLO], { files });
    expect([result.reward, result.error.kind, result.turns]).toEqual([null, 'task', 0]);
  });

  test.concurrent(
    "the agent has a login shell's environment unless the request says no, and the verifier never has",
    async () => {
      const files = image(
        `RUN printf '[[ $- == *i* ]] || return\\nexport TOOL=on\\n' >>/root/.bashrc`,
        verifier('echo ${#TOOL} >$logs/reward.txt'),
      );
      const [login, plain] = await Promise.all(
        [undefined, false].map((login_shell) => trial(['echo "[$TOOL]"'], { files, agent: { login_shell } })),
      );
      expect([login.outputs[0], login.result]).toMatchObject(['[on]\n', { login_shell: true, reward: 0 }]);
      expect([plain.outputs[0], plain.result]).toMatchObject(['[]\n', { login_shell: false, reward: 0 }]);
    },
  );

  test.concurrent(
    'a profile that becomes another shell when it is interactive still gives its environment',
    async () => {
      const files = image(`RUN printf 'export TOOL=on\\n[[ $- != *i* ]] || exec sh\\n' >>/root/.bashrc`);
      expect((await trial(['echo "[$TOOL]"'], { files })).outputs[0]).toBe('[on]\n');
    },
  );

  test.concurrent('a command that became root is killed at its timeout', async () => {
    const files = image('RUN useradd dev && chown dev /app && passwd -d root\nUSER dev');
    const loop = (name) => `su - -c 'while echo x >>/tmp/${name}; do sleep 0.1; done'`;
    const still = 'ls /tmp/[ab]; cat /tmp/[ab] >then; sleep 0.6; cat /tmp/[ab] | cmp - then && echo stopped';
    const { outputs, entries } = await trial([loop('a'), `${loop('b')}; true`, still], {
      files,
      agent: { command_timeout_sec: 4 },
    });
    expect(entries.filter(({ data }) => data.timed_out)).toHaveLength(2);
    expect(outputs[2]).toBe('/tmp/a\n/tmp/b\nstopped\n');
  });
});

describeDocker('on one slot', () => {
  const { deployment } = useDeployment({ flags: ['--max-concurrent', '1'] });

  test('a broken build is tried once for the trials that were queued together, and again for a later one', async () => {
    deployment.addTask('broken', image('RUN sleep 2; echo "build $(date +%s%N)"; false'));
    const request = { task: 'broken', agent: { name: 'nop' } };
    await deployment.submitGroup('queued', { ...request, n: 3 });
    const { members } = await deployment.groupResult('queued');
    const errors = [...members, await deployment.run('later', request)].map(({ error }) => error);
    expect(errors.map(({ kind }) => kind)).toEqual(Array(4).fill('task'));
    const builds = errors.map(({ message }) => /build \d+/.exec(message)[0]);
    expect([new Set(builds.slice(0, 3)).size, new Set(builds).size]).toEqual([1, 2]);
  });

  test('a verification that a worker was killed in goes on from its canary', async () => {
    deployment.addTask(
      'resumed',
      task('', { ...RUNS_CODE, 'solution/solve.sh': `#!/bin/bash\nsleep 3; ${HELLO}\n` }),
    );
    const policy = await startPolicy(['echo exit >code.sh', SUBMIT]);
    await deployment.submit('resumed', { task: 'resumed', policy: policy.spec });
    await eventually('the canary', async () => (await deployment.containers('resumed')).length === 2).finally(
      policy.close,
    );
    await deployment.worker.stop('SIGKILL');
    await deployment.startWorker();
    expect(await deployment.result('resumed')).toMatchObject({ reward: 0, verifier_broken: true });
    expect(await deployment.leftovers()).toEqual(NOTHING);
  });
});
