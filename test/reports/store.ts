/** A store of made-up trials, in the formats that real ones leave: as many as a page has to bear, with text that would be markup. */
import { DirectoryStore } from '../../store/directory';
import { FILE } from '../../store/store';
import { groupResultOf } from '../../core/advantages';
import { resultOf, type Findings } from '../../core/outcome';
import { summarize } from '../../core/summary';
import type { Entry, Trajectory } from '../../core/trajectory';
import { toolCall } from '../support/policy';
import { writeFiles } from '../support/tasks';

export const MARKUP = '</script><!-- <img src=x onerror="document.title=1"> <b>&amp;</b>';
const GROUP_SIZE = 8;
const START = Date.parse('2026-03-02T09:00:00Z');

const PATCH = `diff --git "a/src/caf\\303\\251 a.py" "b/src/caf\\303\\251 a.py"
index 1111111..2222222 100644
--- "a/src/caf\\303\\251 a.py"
+++ "b/src/caf\\303\\251 a.py"
@@ -1,3 +1,4 @@
 def parse(line):
-    return line.split("=")
+    # ${MARKUP}
+    return line.split("=", 1)
 
diff --git a/logo.png b/logo.png
new file mode 100644
index 0000000..3333333
GIT binary patch
literal 1
IcmZPo000310RR91

`;

function entriesFor(index: number, turns: number): Entry[] {
  const entry = (type, turn, data, elapsed_ms = 0): Entry => ({ type, turn, data, elapsed_ms });
  const opening = [
    { role: 'system', content: 'You work alone.' },
    { role: 'user', content: `Values may hold "=". ${MARKUP}` },
  ];
  const turnOf = (turn: number) => {
    const command = `grep -rn parse src/ | sed -n ${turn + 1},+40p # ${MARKUP}`;
    const lines = Array.from(
      { length: 5 + ((index + 7 * turn) % 40) },
      (_, line) => `src/m${(index * 7919 + turn * 613 + line * line * 31) % 9973}.py:${line}: parse(x)`,
    );
    const output = `\x1b[31m${MARKUP}\x1b[0m\n${lines.join('\n')}`;
    const message = { ...toolCall('bash', JSON.stringify({ command })), content: `Let me look. ${MARKUP}` };
    const usage = { prompt_tokens: 900 * turn, completion_tokens: 60 + (index % 90) };
    return [
      entry('reply', turn, { message, finish_reason: 'stop', usage }, 1500 + ((index * 37) % 4000)),
      entry(
        'command',
        turn,
        { command, output, returncode: Number(turn === 2), timed_out: false, out_of_memory: false },
        700,
      ),
      entry('snapshot', turn, { tree: 't', changed: turn === 1 ? ['src/café a.py'] : [] }),
      entry('messages', turn, [{ role: 'tool', tool_call_id: 'call_0', content: output }]),
    ];
  };
  return [entry('messages', 0, opening), ...Array.from({ length: turns }, (_, turn) => turnOf(turn)).flat()];
}

/** Of every 64 trials one fails and one is aborted. Task t is solved by t mod 9 of its 8 samples. */
export function fillStore(dir: string, tasks: number, maxTurns = 8) {
  const ids = [];
  for (let index = 0; index < tasks * GROUP_SIZE; index++) {
    const [number, sample] = [Math.floor(index / GROUP_SIZE), index % GROUP_SIZE];
    const group = `task-${number}`;
    const id = `${group}-${sample}`;
    const trajectory: Trajectory = {
      version: 1,
      agent: { name: 'bash', model: 'my-model' },
      entries: entriesFor(index, 3 + (index % (maxTurns - 2))),
      retries: [],
    };
    const summary = summarize(trajectory);
    const reward = Number((sample * 3) % GROUP_SIZE < number % 9);
    const block = {
      idx: 0,
      start_step: 1,
      end_step: 1,
      paths: ['src/café a.py'],
      reason: 'ok' as const,
      delta: 1.5 * reward,
    };
    const agent = summary.timings.model + summary.timings.commands + 0.2;
    const findings: Findings = {
      end: { stop_reason: index % 11 === 5 ? 'max_turns' : 'submitted' },
      verdict: { reward, rewards: { reward }, timed_out: false, tests: { missing: '' } },
      credit: { status: 'ok', selected: 0, blocks: [block] },
      error: index % 64 === 19 ? { kind: 'policy_server', message: `HTTP 500: ${MARKUP}` } : undefined,
      aborted: index % 64 === 42,
      summary,
      timings: {
        queue: index % 30,
        create: 2.1,
        agent,
        snapshot: 0.3,
        verify: 9 + (index % 7),
        credit: 12,
        cleanup: 0.6,
      },
      retries: [],
    };
    const submitted_at = new Date(START + 900 * index).toISOString();
    const identity = {
      id,
      task: number === 1 ? MARKUP : group,
      group,
      labels: { half: String(number % 2), step: String(Math.floor(number / 10)) },
      submitted_at,
      request_sha256: null,
    };
    // Without the store's syncing, which thousands of files would wait for.
    writeFiles(`${dir}/${id}`, {
      [FILE.result]: JSON.stringify(resultOf(identity, findings, Date.parse(submitted_at) + 60_000)),
      [FILE.trajectory]: JSON.stringify(trajectory),
      [FILE.finalPatch]: PATCH,
      'verifier/test-stdout.txt': `${reward} passed ${MARKUP}`,
    });
    ids.push(id);
  }
  const run = {
    version: 1,
    name: 'made-up',
    settings_sha256: '',
    sandbox: 'docker',
    task_dirs: {},
    samples: [...ids, 'not-yet'],
  };
  writeFiles(`${dir}/made-up`, { [FILE.run]: JSON.stringify(run) });
  return new DirectoryStore(dir);
}

/** Adds "root", its forks and theirs. The parent of "orphan" has been deleted. Only "child" and "orphan" have the label shown=yes. */
export function addForks(dir: string) {
  const add = (id: string, reward: number, more: object = {}) => {
    const trajectory: Trajectory = {
      version: 1,
      agent: { name: 'bash' },
      entries: entriesFor(0, 4),
      retries: [],
    };
    const submitted_at = new Date(START - 60_000).toISOString();
    const result = resultOf(
      { id, task: 'forked', group: null, labels: {}, submitted_at, request_sha256: null },
      {
        end: { stop_reason: 'submitted' },
        verdict: { reward, rewards: { reward }, timed_out: false, tests: { missing: '' } },
        summary: summarize(trajectory),
        timings: {},
        retries: [],
      },
      START,
    );
    writeFiles(`${dir}/${id}`, {
      [FILE.result]: JSON.stringify({ ...result, ...more }),
      [FILE.trajectory]: JSON.stringify(trajectory),
    });
    return result;
  };
  const [fork_of, labels] = [{ trial: 'root', turn: 1 }, { shown: 'yes' }];
  const root = add('root', 0);
  add('late', 0, { fork_of: { trial: 'root', turn: 3 } });
  for (const at of [0, 1, 2, 3]) add(`value-${at}`, Number(at === 2), { fork_of, group: 'value' });
  const group = groupResultOf({ ...root, id: 'value' }, [], 'aborted', START);
  writeFiles(`${dir}/value`, { [FILE.group]: JSON.stringify({ ...group, fork_of, value: 0.25 }) });
  add('child', 1, {
    labels,
    fork_of: { trial: 'value-2', turn: 2 },
    checkpoints: {
      turns: [0, 2, 3],
      exact: [0, 2],
      end: null,
      bytes: 0,
      resume_turn: null,
      problems: [{ turn: 3, why: MARKUP }],
    },
    moves: [{ cause: 'host_lost', from_host: 'a1b2', detail: MARKUP, turn: 2, dropped_turns: 1 }],
  });
  add('grandchild', 0.5, { fork_of: { trial: 'child', turn: 3 } });
  add('orphan', 1, { labels, fork_of: { trial: 'gone', turn: 1 } });
  return new DirectoryStore(dir);
}
