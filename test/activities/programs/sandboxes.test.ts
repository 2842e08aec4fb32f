import { beforeAll, describe, expect, test } from '@jest/globals';
import { join } from 'node:path';
import { entriesOf } from '../../../core/trajectory';
import { NOTHING } from '../../support/deployment';
import { eventually } from '../../support/processes';
import { needsSandbox } from '../../support/skip';
import { prebuilt } from '../../support/stage';
import { tempDir, writeFiles } from '../../support/tasks';
import { expectExactSequences } from '../policy/exact';
import { sglang } from '../policy/mocks/sglang';
import { calling, gate, HELLO, useRig } from '../policy/rig';
import { PYTHON_LOOP, saying, turnOf } from './support';

const answersIn = ({ entries }) =>
  entriesOf(entries, 'request').flatMap(({ data }) => (data.after === null ? [] : data.messages[0].content));

for (const sandbox of ['docker', 'bubblewrap', 'apptainer'] as const)
  needsSandbox(sandbox).describe(`on ${sandbox}`, () => {
    const { deployment, trial } = useRig(sandbox);

    test("a user's own agent runs from its read-only folder, as any user and with no network", async () => {
      const dir = writeFiles(tempDir(), {
        'src/start.sh': PYTHON_LOOP.command,
        'mine.yaml':
          'folder: src\ncommand: bash "$TRIALFLOW_AGENT_DIR/start.sh"\nenv: { NOTE: "${TRIALFLOW_AGENT_HOME}/a/note" }\nfiles: { a/note: "it\'s $(${TRIALFLOW_MODEL})" }\n',
      });
      expect(await deployment.cli(['agents', 'install', join(dir, 'mine.yaml')]).exited).toMatchObject({
        code: 0,
      });
      deployment.addTask('guest', prebuilt('workdir = "/tmp"\n[agent]\nuser = "nobody"'));
      const script = [
        calling(`${HELLO}; id -un; cat "$NOTE"`),
        calling('touch "$TRIALFLOW_AGENT_DIR/x"'),
        saying('Done.'),
      ];
      const played = await trial(sglang, script, {
        task: 'guest',
        agent: { name: 'mine' },
        guards: { no_network: true },
      });
      expect(played.result).toMatchObject({ error: null, reward: 1 });
      expect(answersIn(played)).toEqual([
        "nobody\nit's $(scripted)",
        expect.stringContaining('Read-only file system'),
      ]);
      expectExactSequences(played);
    });
  });

needsSandbox('docker').describe('in a container', () => {
  const { deployment, begin, trial } = useRig('docker');
  beforeAll(() => void deployment.addTask('ready', prebuilt()));
  const request = { task: 'ready', agent: PYTHON_LOOP };

  test.each([
    ['its program', 'kill -9 $PPID', 'submitted'],
    ['the relay', 'pkill -9 relay-', 'sandbox_broken'],
    ['everything', 'kill -9 -1', 'sandbox_broken'],
    ['the link, and all that is called node', 'pkill -9 -x cat; pkill -9 -f "nod[e]"', 'submitted'],
  ])('a policy that kills %s is scored', async (_, command, stop_reason) => {
    const { result } = await trial(sglang, [calling(`${HELLO}; ${command}`), saying('Done.')], request);
    expect(result).toMatchObject({ error: null, reward: 1, stop_reason });
  });

  test('a Compose project has the relay too', async () => {
    deployment.addTask(
      'compose',
      prebuilt('', { 'environment/docker-compose.yaml': 'services:\n  main: {}\n' }),
    );
    const { result } = await trial(sglang, [calling(HELLO), saying('Done.')], {
      ...request,
      task: 'compose',
    });
    expect(result).toMatchObject({ error: null, reward: 1 });
  });

  describe('the worker is killed', () => {
    const STEPS = [
      'echo first >>/tmp/ran',
      'echo second >>/tmp/ran; until [[ ! -e /tmp/wait ]]; do sleep 0.1; done',
      `${HELLO}; cat /tmp/ran`,
    ];
    const step = (call) => (turnOf(call) < STEPS.length ? calling(STEPS[turnOf(call)]) : saying('Done.'));

    test('during a command, a generation and a pause, and the program sees nothing of it', async () => {
      const labels = { at: 'pause' };
      const killed = gate();
      const options = { ...request, credit: { utility: 'reward', control: false } };
      const [command, generation, pause] = await Promise.all([
        // The command ends while no worker is there.
        begin(sglang, (call) => (turnOf(call) === 1 ? calling(`${STEPS[1]}; sleep 4`) : step(call)), options),
        begin(
          sglang,
          (call, index) => (index === 2 ? killed.opened.then(() => ({ ids: [] })) : step(call)),
          options,
        ),
        begin(
          sglang,
          async (call, index) => (
            index === 1 && (await deployment.http('POST', '/v1/pause', { labels })),
            step(call)
          ),
          { ...options, labels },
        ),
      ]);
      await eventually('the generation', () => generation.calls.length === 3);
      await deployment.held(pause.id);
      await deployment.worker.stop('SIGKILL');
      killed.open();
      await deployment.startWorker();
      await deployment.http('POST', '/v1/resume', { labels });

      for (const [begun, asked] of [
        [command, [0, 1, 2, 3]],
        [generation, [0, 1, 2, 2, 3]],
        [pause, [0, 1, 2, 3]],
      ] as const) {
        const played = await begun.finish();
        expect(played.result).toMatchObject({
          reward: 1,
          turns: 4,
          program: { returncode: 0, sequences: 1 },
          credit: { blocks: [{ start_step: 2, delta: 1 }] },
        });
        expect(played.result.retries).toContainEqual(expect.objectContaining({ step: 'agent' }));
        expect(played.calls.map(turnOf)).toEqual(asked);
        expect(answersIn(played)).toEqual(['', '', 'first\nsecond\n']);
        expectExactSequences(played);
        expect(await deployment.leftovers(played.id)).toEqual(NOTHING);
      }
    });
  });
});
