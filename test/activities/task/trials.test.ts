/** Whole trials of the tasks that use more of Harbor's format than an image and a test script. */
import { expect, test } from '@jest/globals';
import { execFile } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { DirectoryStore } from '../../../store/directory';
import { writeOutputs } from '../../../reports/formats/harbor-outputs';
import { HELLO, useDeployment, verifier } from '../../support/trials';
import { imageToml } from '../sandbox/harness';
import { BASE_IMAGE, describeDocker } from '../../support/docker';
import { SUBMIT, toolCall } from '../../support/policy';
import { eventually } from '../../support/processes';
import { tempDir } from '../../support/tasks';
import { composeFile, labelled, sidecar } from './support';

const task = (toml: string, environment = '', files = {}) => ({
  'task.toml': `${toml}\n${imageToml(environment)}`,
  'environment/Dockerfile': null,
  ...files,
});

const step = (name: string, script: string, files = {}) => ({
  [`steps/${name}/instruction.md`]: `Do ${name}.`,
  [`steps/${name}/tests/test.sh`]: verifier(script)['tests/test.sh'],
  ...Object.fromEntries(Object.entries(files).map(([path, text]) => [`steps/${name}/${path}`, text])),
});
const scores = (reward: number | string) => `echo ${reward} >$logs/reward.txt`;
const INTERFACES = 'ls /sys/class/net | grep -c eth';

describeDocker("Harbor's task format", () => {
  const { trial, deployment } = useDeployment({ flags: ['--max-concurrent', '16'] });
  const stored = (id, file) => readFileSync(join(deployment.trialsDir, id, file), 'utf8');

  test.concurrent(
    'steps share a sandbox and a conversation, each with its own files, user, network and verdict',
    async () => {
      const toml = `[[steps]]
      name = "one"
      agent.network_mode = "no-network"
      [[steps]]
      name = "two"
      agent = { user = "nobody", timeout_sec = 2 }
      verifier = { env = { PART = "0.5" }, network_mode = "no-network" }
      healthcheck.command = "test -e /tmp/set-up"
      min_reward = 1
      [[steps]]
      name = "never"`;
      const files = task(toml, '', {
        'instruction.md': null,
        'tests/shared': 'shared',
        ...step(
          'one',
          `echo answer-$((6 * 7)); [[ -e hello.txt && -e /tests/shared ]] && ${scores(`$(${INTERFACES})`)}`,
        ),
        ...step('two', `[[ $(${INTERFACES}) == 0 ]] && ${scores('$PART')}`, {
          'workdir/given': 'given\n',
          'workdir/setup.sh': 'whoami >/tmp/set-up\r\n',
        }),
        'steps/never/instruction.md': 'Never.',
      });
      const { id, result, outputs, messages } = await trial(
        [
          `${HELLO}; ${INTERFACES}`,
          SUBMIT,
          `cat hello.txt given /tmp/set-up; ls /tests 2>/dev/null; grep -rl answer-4[2] /logs /.trialflow; ${INTERFACES}`,
          'sleep 600',
        ],
        { files, credit: { utility: 'reward' } },
      );
      expect(result).toMatchObject({
        status: 'scored',
        reward: 0.75,
        turns: 4,
        steps: [
          { name: 'one', stop_reason: 'submitted', rewards: { reward: 1 } },
          { name: 'two', stop_reason: 'agent_timeout', rewards: { reward: 0.5 } },
        ],
        credit: { status: 'ok', blocks: [{ start_step: 0, paths: ['hello.txt'] }] },
      });
      expect([outputs[0], outputs[2]]).toEqual(['0\n', 'hello\ngiven\nnobody\n1\n']);
      expect(messages.map(({ role }) => role[0]).join('')).toBe('suatatuat');
      expect(messages[6].content).toBe('Do two.');
      expect(stored(id, 'steps/two/verifier/test-stdout.txt')).toBe('');
    },
  );

  const threeSteps = (toml = '', second = {}) =>
    task(`${toml}\nsteps = [{ name = "a" }, { name = "b" }, { name = "c" }]`, '', {
      ...step('a', scores(1)),
      ...step('b', scores(1), second),
      ...step('c', scores(1)),
    });

  test.concurrent('the steps that a broken sandbox cannot run score 0', async () => {
    const { result } = await trial([SUBMIT, 'rm -rf /.trialflow'], { files: threeSteps() });
    expect(result).toMatchObject({ status: 'scored', stop_reason: 'sandbox_broken', reward: 1 / 3 });
    expect(result.steps[2].not_run).toContain('the sandbox broke');
  });

  test.concurrent.each([
    ['mean', { status: 'scored', reward: 1 }],
    ['final', { status: 'failed', reward: null, error: { kind: 'task' } }],
  ])('a step whose setup fails ends a trial under "%s"', async (strategy, expected) => {
    const files = threeSteps(`multi_step_reward_strategy = "${strategy}"`, {
      'workdir/setup.sh': 'echo why; exit 4',
    });
    const { result } = await trial([], { files });
    expect(result).toMatchObject(expected);
    expect(result.steps[1].not_run).toBe('steps/b/workdir/setup.sh exited with 4, and printed: why');
  });

  test.concurrent(
    'a separate verifier sees only the artifacts, and credit is judged the same way',
    async () => {
      const toml = `artifacts = [{ source = "/app/out", destination = "renamed", exclude = ["*.tmp"] }, "/app/missing"]
      verifier = { environment_mode = "separate", collect = [{ command = "echo hooked >/logs/artifacts/hook" }] }`;
      const files = task(toml, '', {
        'tests/Dockerfile': `FROM ${BASE_IMAGE}\nCOPY . /tests/\n`,
        ...verifier(
          `find /app /logs/artifacts -mindepth 1 ! -type d | sort; stat -c %a /app/out /app/out/score; ${scores('$(cat /app/out/link || echo 0)')}`,
        ),
      });
      const work =
        'mkdir out; echo 1 >out/score; touch out/a.tmp private; ln -s /tests/test.sh out/leak; ln -s /app/out/score out/link; chmod 600 out/score; chmod 750 out';
      const { result } = await trial([work], { files, credit: { utility: 'reward', control: false } });
      expect(result).toMatchObject({
        status: 'scored',
        reward: 1,
        credit: { status: 'ok', blocks: [{ delta: 1 }] },
      });
      const exported = tempDir();
      await writeOutputs(new DirectoryStore(deployment.trialsDir), result, exported);
      const read = (file) => readFileSync(join(exported, file), 'utf8');
      expect(read('verifier/test-stdout.txt')).toBe(
        '/app/out/link\n/app/out/score\n/logs/artifacts/hook\n750\n600\n',
      );
      expect([read('artifacts/renamed/link'), read('artifacts/logs/artifacts/hook')]).toEqual([
        '1\n',
        'hooked\n',
      ]);
      expect(JSON.parse(read('artifacts/manifest.json')).map(({ status }) => status)).toEqual([
        'ok',
        'ok',
        'failed',
      ]);
    },
  );

  test.concurrent('an ENTRYPOINT starts a service, and the agent waits for the healthcheck', async () => {
    const files = {
      'task.toml':
        'environment.healthcheck = { command = "test -e /up", start_period_sec = 600, start_interval_sec = 0.2, retries = 1 }',
      'environment/Dockerfile': `FROM ${BASE_IMAGE}\nWORKDIR /app\nENTRYPOINT ["sh", "-c", "(sleep 2; touch /up) & exec \\"$@\\"", "-"]\n`,
    };
    expect((await trial([`test -e /up && ${HELLO}`], { files })).result.reward).toBe(1);
  });

  test.concurrent.each([
    [
      'a failing healthcheck',
      task('', 'healthcheck = { command = "echo down; false", interval_sec = 0 }'),
      /failed 3 times in a row.* printed: down/,
    ],
    ['more GPUs than there are', task('', 'gpus = 99'), /cannot give environment.gpus/],
    [
      "a verifier's image without tests",
      task(`verifier.environment.docker_image = "${BASE_IMAGE}"`),
      /must hold \/tests\/test.sh/,
    ],
  ])('%s gives no reward', async (_what, files, message) => {
    const { result } = await trial([], { files });
    expect(result).toMatchObject({
      status: 'failed',
      reward: null,
      error: { message: expect.stringMatching(message) },
    });
  });

  test.concurrent.each([
    ['a few files', 0],
    ['many files', 40],
  ])('tests of %s arrive with their names, bytes and modes', async (_what, more) => {
    const files = {
      ...Object.fromEntries(Array.from({ length: more }, (_, n) => [`tests/more/${n}`, ''])),
      "tests/-d é/$(a) 'b'\n": Buffer.from([0, 255, 13, 10]),
      'tests/.empty': '',
      'tests/helper.sh': '',
      ...verifier(
        `cd /tests; stat -c '%a %u %s' .empty helper.sh; od -An -tx1 ./-d*/*a*b*; echo 1 >$logs/reward.txt`,
      ),
    };
    const { id } = await trial([], { files });
    expect(readFileSync(join(deployment.trialsDir, id, 'verifier/test-stdout.txt'), 'utf8')).toBe(
      '644 0 0\n755 0 0\n 00 ff 0d 0a\n',
    );
  });

  test.concurrent('scripts from Windows run, and .harborignore leaves files out', async () => {
    const saved = (text) => `\ufeff${text.replaceAll('\n', '\r\n')}`;
    const files = task('', '', {
      'solution/solve.sh': saved(`#!/bin/bash\n${HELLO}\n`),
      'tests/test.sh': saved('#!/bin/bash\n. /tests/lib/check.sh\n'),
      'tests/lib/check.sh': saved(
        "[[ $(cat hello.txt /tests/*.txt) == $'hello\\na\\r' ]] && echo 1 >/logs/verifier/reward.txt\n",
      ),
      'tests/data.txt': 'a\r\n',
      'tests/notes.txt': 'private',
      'tests/.harborignore': saved('notes.*\n'),
    });
    expect((await trial([], { files, agent: { name: 'oracle' } })).result).toMatchObject({
      error: null,
      reward: 1,
    });
  });

  test.concurrent("a task's MCP servers are the tool agent's tools, over each transport", async () => {
    const servers = `mcp_servers = [
      { name = "web", transport = "streamable-http", url = "http://counter:8000/mcp" },
      { name = "old", url = "http://counter:8000/sse" },
      { name = "own", transport = "stdio", command = "python3", args = ["/server.py"] },
    ]`;
    const healthcheck = {
      test: ['CMD', 'bash', '-c', ': </dev/tcp/localhost/8000'],
      interval: '0.5s',
      retries: 100,
    };
    const counter = { build: '.', hostname: 'counter', command: 'python3 /server.py 8000', healthcheck };
    const files = {
      ...composeFile({ services: { main: { hostname: 'main' }, counter } }),
      'task.toml': `[environment]\n${servers}`,
      'environment/Dockerfile': `FROM ${BASE_IMAGE}\nCOPY server.py /\n`,
      'environment/server.py': readFileSync(join(__dirname, 'mcp-server.py')),
    };
    const tool_selection = ['add', 'old__add', 'own__add'];
    const script = [
      ...tool_selection.map((name) => ({ message: toolCall(name, '{"n": 2}') })),
      { message: { role: 'assistant', content: 'Done.' } },
    ];
    const { result, messages } = await trial(script, { files, agent: { name: 'tool' }, tool_selection });
    expect(result).toMatchObject({ error: null, stop_reason: 'submitted' });
    expect(messages.filter(({ role }) => role === 'tool').map(({ content }) => content)).toEqual([
      '2 on counter',
      '4 on counter',
      '2 on main',
    ]);
  });

  const parks = 'touch /data/parked; until [ -e /data/go ]; do sleep 0.2; done';
  const volumes = ['data:/data'];
  const project = (db = {}) =>
    composeFile({
      services: { main: { volumes }, db: sidecar(undefined, { volumes, ...db }) },
      volumes: { data: {} },
    });

  // Not concurrent, so it has the worker to itself.
  test('a killed worker repeats and leaks nothing, whether Compose, a later step or a hook was running', async () => {
    const health = {
      healthcheck: { test: 'touch /data/parked; test -e /data/go', interval: '0.5s', retries: 1000 },
    };
    const collects = `artifacts = [{ source = "/data/count", service = "db" }]
      verifier = { environment_mode = "separate", collect = [{ service = "db", command = "echo x >>/data/count; ${parks}" }] }`;
    const counts = scores('$(wc -l </data/count)');
    const steps = { ...step('a', scores(1)), ...step('b', counts) };
    const trials = [
      trial([HELLO], { files: task('', '', project(health)) }),
      trial([SUBMIT, `echo x >>/data/count; ${parks}`], {
        files: task('steps = [{ name = "a" }, { name = "b" }]', '', { ...project(), ...steps }),
        agent: { command_timeout_sec: 600 },
      }),
      trial([], {
        files: task(collects, '', {
          ...project(),
          ...verifier(counts),
          'tests/Dockerfile': `FROM ${BASE_IMAGE}\nCOPY . /tests/\n`,
        }),
      }),
    ];
    deployment.addTask('doomed', task('', '', project(health)));
    await deployment.submit('terminated', { task: 'doomed', agent: { name: 'nop' } });
    const sidecars = await eventually('four sidecars', async () => {
      const found = (await deployment.containers()).filter(
        ({ Names, State }) => Names[0].includes('-db-') && State === 'running',
      );
      return found.length === 4 && found;
    });
    const inSidecar = (Id, script) => promisify(execFile)('docker', ['exec', Id, 'sh', '-c', script]);
    for (const { Id } of sidecars) await inSidecar(Id, 'until [ -e /data/parked ]; do sleep 0.2; done');

    await deployment.worker.stop('SIGKILL');
    await deployment.temporal.workflow.getHandle('terminated').terminate();
    await deployment.startWorker();
    for (const { Id, Labels } of sidecars)
      if (Labels['trialflow.trial'] !== 'terminated') await inSidecar(Id, 'touch /data/go');
    const ended = await Promise.all(trials);
    expect(ended.map(({ result }) => [result.error, result.reward])).toEqual(Array(3).fill([null, 1]));
    expect(ended.map(({ result }) => result.retries[0].step)).toEqual(['create', 'agent-step2', 'verifier']);
    expect(ended[1].calls.map(({ turn }) => turn)).toEqual([0, 1, 2]);
    expect((await deployment.result('terminated')).status).toBe('aborted');
    await eventually('the reaper', async () => (await deployment.leftovers()).slots.length === 0);
    expect(await labelled(`trialflow.host=${deployment.hostId}`)).toEqual([]);
  });
});
