/** The makers' own programs, offline and with an empty home, against a scripted engine. */
import { beforeAll, describe, expect } from '@jest/globals';
import { cpSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { parseReply } from '../../../activities/policy/tokens/tool-calls';
import { entriesOf } from '../../../core/trajectory';
import { logIn } from '../../../core/turns';
import { NOTHING } from '../../support/deployment';
import { startPolicy, SUBMIT } from '../../support/policy';
import { ROOT } from '../../support/processes';
import { expectExactSequences } from '../policy/exact';
import { sglang } from '../policy/mocks/sglang';
import { decode, useRig } from '../policy/rig';
import { isInstalled, needsProgram, withPrograms } from './installed';
import { callOf, saying, turnOf } from './support';

const SHELLS = {
  'claude-code': (command) => callOf('Bash', { description: 'Run it', command }),
  codex: (cmd) => callOf('exec_command', { cmd }),
  opencode: (command) => callOf('bash', { command }),
  'qwen-code': (command) => callOf('run_shell_command', { command, is_background: false }),
  mini: (command) => callOf('bash', { command }),
};
const FIX = "sed 's/key value _/key value/' parse.sh >/tmp/new && cat /tmp/new >parse.sh";
const OFFLINE = { task: 'fix-parser', guards: { no_network: true }, policy: { context_length: 1_000_000 } };

const rig = useRig('docker');
beforeAll(() => {
  withPrograms(rig.deployment);
  cpSync(join(ROOT, 'examples/tasks'), rig.deployment.tasksDir, { recursive: true });
});

const ending = (name) => (name === 'mini' ? SHELLS.mini(SUBMIT) : 'It is fixed.');

describe.each(Object.keys(SHELLS))('%s', (name) => {
  const shell = SHELLS[name];

  needsProgram(name).test(
    'solves a bundled task in one exact sequence, with credit for its edit',
    async () => {
      const replies = [
        `<think>\nLook first.\n</think>\n\nI will read it. \n${shell('cat parse.sh')}`,
        `<think>\nThe third field takes the rest.\n</think>\n\n${shell(FIX)}`,
        `${shell('sleep 0.2; echo one')}\n${shell('echo two')}`,
        ending(name),
      ];
      const trial = await rig.trial(sglang, (call) => saying(replies[turnOf(call)]), {
        ...OFFLINE,
        agent: { name },
        credit: { control: false },
      });
      expect(trial.result).toMatchObject({
        error: null,
        reward: 1,
        stop_reason: 'submitted',
        turns: 4,
        program: { returncode: 0, sequences: 1, main_share: 1 },
        credit: { status: 'ok', blocks: [{ start_step: 1, end_step: 1, paths: ['parse.sh'] }] },
      });
      expectExactSequences(trial);
      expect(decode(trial.tokens.prompt_ids)).toContain('It cuts a value short at a second `=`');
      expect(decode(trial.tokens.response_ids)).toMatch(
        /<tool_response>[^<]*one[^<]*<\/tool_response>\s*<tool_response>[^<]*two/,
      );
      const { credit, turn_spans } = trial.tokens;
      expect([credit.localized.findIndex(Boolean), credit.localized.findLastIndex(Boolean) + 1]).toEqual(
        turn_spans[1],
      );
      expect(await rig.deployment.leftovers(trial.id)).toEqual(NOTHING);
    },
  );
});

const SEARCHES = {
  opencode: callOf('grep', { pattern: 'read -r' }),
  'qwen-code': callOf('grep_search', { pattern: 'read -r' }),
  codex: SHELLS.codex('rg "read -r"'),
};
const SPAWNS = {
  'claude-code': callOf('Agent', {
    description: 'Look',
    prompt: 'HELPER: look around.',
    run_in_background: false,
  }),
  opencode: callOf('task', { description: 'Look', prompt: 'HELPER: look around.', subagent_type: 'general' }),
};

for (const [name, search] of Object.entries(SEARCHES))
  needsProgram(name).test(`${name} can search an image that has no ripgrep`, async () => {
    const { tokens } = await rig.trial(sglang, [saying(search), saying('Done.')], {
      ...OFFLINE,
      agent: { name },
    });
    expect(decode(tokens.response_ids)).toContain('key value _');
  });

for (const [name, spawn] of Object.entries(SPAWNS))
  needsProgram(name).test(`${name}'s subagent is a sequence of its own, however long`, async () => {
    const script = (call) => {
      const isHelper = !decode(call.prompt).includes('cuts a value short');
      if (isHelper) return saying(turnOf(call) < 2 ? SHELLS[name]('true') : 'Nothing there.');
      return saying(turnOf(call) === 0 ? spawn : 'Done.');
    };
    const trial = await rig.trial(sglang, script, { ...OFFLINE, agent: { name } });
    expect(trial.sequences.map(({ kind }) => kind)).toEqual(['main', 'subagent']);
    expectExactSequences(trial);
  });

for (const name of ['claude-code', 'opencode', 'qwen-code'])
  needsProgram(name).test(`${name} compacts after an overflow, and goes on`, async () => {
    const policy = await startPolicy(({ turn }) => {
      const call = (command) => ({
        message: parseReply(SHELLS[name](command), 'hermes', [], policy.calls.length),
      });
      const count = policy.calls.length;
      if (count < 4) return call(`seq ${1000 + turn}`);
      if (count === 4) return { status: 400, body: "This model's maximum context length is 9000 tokens." };
      const content =
        '<summary><state_snapshot>Numbers were printed. Fix it next.</state_snapshot></summary>';
      return count === 6 ? call(FIX) : { message: { role: 'assistant', content } };
    });
    const id = `compacts-${name}`;
    const result = await rig.deployment.run(id, { ...OFFLINE, policy: policy.spec, agent: { name } });
    policy.close();
    expect(result).toMatchObject({ reward: 1, stop_reason: 'submitted' });
    expect(result.program.sequences).toBeGreaterThan(1);
  });

needsProgram('codex').test(
  'no program notices a long pause, or that its worker was killed in it',
  async () => {
    const labels = { held: 'all' };
    const names = Object.keys(SHELLS).filter(isInstalled);
    await rig.deployment.http('POST', '/v1/pause', { labels });
    const begun = await Promise.all(
      names.map((name) => {
        const script = [saying(SHELLS[name](FIX)), saying(ending(name))];
        return rig.begin(sglang, script, { ...OFFLINE, agent: { name }, labels });
      }),
    );
    for (const { id } of begun) await rig.deployment.held(id);
    await rig.deployment.worker.stop('SIGKILL');
    await sleep(1000 * Number(process.env.TRIALFLOW_TEST_PAUSE_SEC ?? 5));
    await rig.deployment.startWorker();
    await rig.deployment.http('POST', '/v1/resume', { labels });
    for (const { finish } of begun) {
      const trial = await finish();
      expect(trial.result).toMatchObject({ reward: 1, turns: 2, program: { returncode: 0, sequences: 1 } });
      expect(entriesOf(trial.entries, 'request')).toHaveLength(2);
      expect(logIn(trial.entries)).not.toMatch(/api_retry|Reconnecting|Retrying/i);
      expectExactSequences(trial);
    }
  },
  900_000,
);

for (const name of Object.keys(SHELLS))
  needsProgram(name).test(`${name} is scored after malformed, empty and cut-off replies`, async () => {
    const broken = SHELLS[name]('true');
    const script = [
      saying(broken.replace('}', '')),
      saying(callOf('no_such_tool', {})),
      saying(SHELLS[name](FIX)),
      saying(`<think>${'Hm. '.repeat(300)}`),
      saying(''),
    ];
    const policy = { ...OFFLINE.policy, sampling: { max_tokens: 600 } };
    const sampler = (_, index) => script[index] ?? saying(ending(name));
    const trial = await rig.trial(sglang, sampler, { ...OFFLINE, policy, agent: { name } });
    expect(trial.result).toMatchObject({ status: 'scored', reward: 1 });
    expectExactSequences(trial);
  });
