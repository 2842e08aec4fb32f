/** Harbor, mini-swe-agent and Inspect themselves, on the external agent. */
import { beforeAll, expect } from '@jest/globals';
import { execFile } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { delimiter, dirname, join } from 'node:path';
import { promisify } from 'node:util';
import { NOTHING } from '../../support/deployment';
import { startPolicy } from '../../support/policy';
import { eventually, ROOT, withoutOperatorSettings } from '../../support/processes';
import { whyMissing } from '../../support/sandboxes';
import { skipping } from '../../support/skip';
import { prebuilt } from '../../support/stage';
import { makeTask, tempDir } from '../../support/tasks';
import { expectExactSequences } from '../policy/exact';
import { startEngine } from '../policy/mocks/engine';
import { sglang } from '../policy/mocks/sglang';
import { HELLO, useRig } from '../policy/rig';
import { saying } from '../programs/support';

const { TRIALFLOW_TEST_HARBOR_PYTHON: harbor, TRIALFLOW_TEST_INSPECT_PYTHON: inspect } = process.env;
const mini = process.env.TRIALFLOW_TEST_MINI_PYTHONS?.split(delimiter).at(-1);
const LONG_MS = 400_000;

const noPeers =
  harbor && inspect && mini ? undefined : 'Harbor, Inspect or mini-swe-agent is missing: see .ci/with-peers';
const { describe, test } = skipping(whyMissing('docker') ?? noPeers);

describe('inside other tools', () => {
  const { deployment } = useRig('docker');
  let url: string;
  beforeAll(async () => {
    ({ url } = await deployment.addGateway({ flags: ['--allow-task-upload'] }));
    deployment.addTask('plain', prebuilt());
  });

  /** Offline, with an empty home and a dummy key. */
  function run(program: string, args: string[], env = {}) {
    const own = {
      HOME: tempDir(),
      PYTHONPATH: join(ROOT, 'python/src'),
      PYTHONDONTWRITEBYTECODE: '1',
      TRIALFLOW_URL: url,
    };
    const offline = { OPENAI_API_KEY: 'none', LITELLM_LOCAL_MODEL_COST_MAP: 'True', HARBOR_TELEMETRY: 'off' };
    const running = promisify(execFile)(program, args, {
      cwd: own.HOME,
      env: { ...withoutOperatorSettings(), ...own, ...offline, ...env },
    });
    running.child.stdin.end();
    return running.then(
      ({ stdout }) => stdout,
      ({ stdout, stderr }) => Promise.reject(new Error(stdout + stderr)),
    );
  }

  test(
    "`harbor run` plays its oracle, with its own verifier and the task's user",
    async () => {
      const jobs = tempDir();
      const task = makeTask({
        ...prebuilt('workdir = "/tmp"\n[agent]\nuser = "nobody"'),
        'solution/solve.sh': `#!/bin/bash\nid -un; [[ $UID != 0 ]] && ${HELLO}\n`,
      });
      const env = ['--env', 'trialflow.harbor:SandboxEnvironment'];
      await run(join(dirname(harbor), 'harbor'), [
        'run',
        '-p',
        task,
        '-a',
        'oracle',
        ...env,
        '-o',
        jobs,
        '--job-name',
        'job',
        '-y',
      ]);
      const trial = join(
        jobs,
        'job',
        readdirSync(join(jobs, 'job')).find((name) => name.startsWith('task__')),
      );
      const { exception_info, verifier_result } = JSON.parse(
        readFileSync(join(trial, 'result.json'), 'utf8'),
      );
      expect([exception_info, verifier_result.rewards]).toEqual([null, { reward: 1 }]);
      expect(readFileSync(join(trial, 'agent/oracle.txt'), 'utf8')).toBe('nobody\n');
      await eventually('the cleanup', async () => (await deployment.leftovers()).slots.length === 0);
      expect(await deployment.leftovers()).toEqual(NOTHING);
    },
    LONG_MS,
  );

  test(
    'Terminus 2 gives exact tokens, and is scored when it ends its own terminal or waits out its time',
    async () => {
      const typing = (keys: string[], task_complete = false, duration = 0.5) =>
        saying(
          JSON.stringify({
            analysis: 'a',
            plan: 'p',
            commands: keys.map((text) => ({ keystrokes: `${text}\n`, duration })),
            task_complete,
          }),
        );
      const scripts = {
        solves: [typing([HELLO]), saying('No JSON.'), typing([], true), typing([], true)],
        exits: [typing([HELLO, 'exit', 'ls'])],
        waits: [typing([HELLO], false, 60)],
      };
      const engines = await Promise.all(
        Object.values(scripts).map((script) => startEngine(sglang, (_, index) => script[index])),
      );
      const requests = engines.map(({ spec }, index) => ({
        task: 'plain',
        limits: index === 2 ? { agent_timeout_sec: 12 } : {},
        policy: { ...spec, tokenizer: 'chatml' },
        credit: { utility: 'reward' },
      }));
      const code = `import asyncio, json, sys, trialflow, trialflow.harbor
for id, request in zip(sys.argv[2:], json.loads(sys.argv[1])):
    asyncio.run(trialflow.harbor.run_terminus(trialflow.AsyncClient(), request, id=id))`;
      await run(harbor, ['-c', code, JSON.stringify(requests), ...Object.keys(scripts)]).finally(() =>
        engines.forEach(({ close }) => close()),
      );

      const { sequences } = (await deployment.http('GET', '/v1/trials/solves/sequences')).body;
      expectExactSequences({ sequences, calls: engines[0].calls });
      expect(await deployment.result('solves')).toMatchObject({
        ...{ reward: 1, turns: 4, program: { sequences: 1 } },
        credit: { blocks: [{ start_step: 0, delta: 1 }] },
      });
      expect((await deployment.result('exits')).reward).toBe(1);
      expect(await deployment.result('waits')).toMatchObject({ reward: 1, stop_reason: 'agent_timeout' });
    },
    LONG_MS,
  );

  test(
    '`mini` works in a sandbox, and its trajectory has the reward',
    async () => {
      const [policy, file] = [await startPolicy([HELLO]), join(tempDir(), 'run.json')];
      const own = [
        '--environment-class',
        'trialflow.minisweagent.SandboxEnvironment',
        '-c',
        'mini.yaml',
        '-c',
        'environment.task=plain',
      ];
      const env = {
        OPENAI_BASE_URL: policy.url,
        MSWEA_CONFIGURED: 'true',
        MSWEA_COST_TRACKING: 'ignore_errors',
      };
      await run(
        join(dirname(mini), 'mini'),
        [...own, '-m', 'openai/scripted', '-t', 'Say hello.', '-y', '--exit-immediately', '-o', file],
        env,
      ).finally(policy.close);
      expect(JSON.parse(readFileSync(file, 'utf8')).info).toMatchObject({
        exit_status: 'Submitted',
        trialflow: { reward: 1 },
      });
      expect(policy.calls[0].body.messages[1].content).toContain('Linux');
    },
    LONG_MS,
  );

  test(
    "Inspect's checks pass, but for the gaps that they list",
    async () => {
      const output = await run(inspect, [
        '-m',
        'pytest',
        '-q',
        '-p',
        'no:cacheprovider',
        join(__dirname, 'inspect_checks.py'),
      ]);
      expect(output).toMatch('47 passed, 3 xfailed');
    },
    LONG_MS,
  );
});
