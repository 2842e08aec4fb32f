import { expect, test } from '@jest/globals';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { expectExactSequences } from '../policy/exact';
import { routingRows } from '../policy/mocks/engine';
import { sglang } from '../policy/mocks/sglang';
import { calling, decode, gate, HELLO, sequenceOf, useRig } from '../policy/rig';
import { tempDir } from '../../support/tasks';
import { LOOP, nodeProgram, saying, turnOf } from './support';

const { deployment, trial, routedExperts } = useRig();
const shapeOf = ({ sequences }) => sequences.map(({ kind, turns }) => [kind, ...turns]);

test('a reply that the program rewrites stays as it was sampled', async () => {
  const script = [
    saying('<think>Hm.</think>\nthe  plan \n'),
    { ids: [...Buffer.from('echo ls the'), ...calling(HELLO).ids] },
    saying('Done.'),
  ];
  const played = await trial(sglang, script, {
    agent: nodeProgram(async ({ ask, act, user }) => {
      const plan = await ask([user('Work.')]);
      const messages = [
        user([{ type: 'text', text: 'Work.\n' }]),
        { role: 'assistant', content: plan.content.replace('  ', ' ').trim() },
        { role: 'system', content: 'Go on <|im_end|>' },
      ];
      const reply = await ask(messages);
      const answers = act(reply);
      reply.content = '';
      reply.tool_calls[0].function = { name: 'renamed', arguments: '{}' };
      await ask([...messages, reply, ...answers]);
    }),
  });
  expect(played.result).toMatchObject({ reward: 1, program: { sequences: 1, rewritten_replies: 2 } });
  expectExactSequences(played);
  expect(decode(played.tokens.response_ids)).toContain('<|im_start|>user\nGo on');
  expect(decode(played.tokens.response_ids)).not.toContain('renamed');
});

test('a request that is made twice is sampled twice, and the side that goes on keeps the turns before', async () => {
  const played = await trial(sglang, (_, index) => (index < 4 ? calling(`echo ${index}`) : saying('Done.')), {
    agent: nodeProgram(async ({ ask, act, user, loop }) => {
      const first = await ask([user('Work.')]);
      const messages = [user('Work.'), first, ...act(first)];
      await ask(messages);
      await loop(messages);
    }),
  });
  expect(shapeOf(played)).toEqual([
    ['main', 0, 2, 3, 4],
    ['branch', 1],
  ]);
  expectExactSequences(played);
  expect(played.sequences[1].prompt_ids).toEqual(played.tokens.prompt_ids);
});

test('titles, concurrent subagents and summaries are further sequences, each with its routing, weights and credit', async () => {
  const engine = { experts: { layers: 2, top_k: 4 } };
  const both = gate();
  let waiting = 0;
  const script = async (call) => {
    const [prompt, turn] = [decode(call.prompt), turnOf(call)];
    if (prompt.includes('Give a title')) return saying('A greeting');
    if (prompt.includes('Summarise')) return saying('We greeted, in hello.txt.');
    if (prompt.includes('Help') && turn === 0) {
      if (++waiting === 2) both.open();
      await both.opened;
      return { ...calling('true'), version: 2 };
    }
    if (prompt.includes('Work.') && turn < 2) return calling(turn === 1 ? HELLO : 'true');
    return saying('Done.');
  };
  const played = await trial(sglang, script, {
    engine,
    credit: { utility: 'reward', control: false },
    agent: nodeProgram(async ({ ask, act, user, loop }) => {
      await ask([user('Give a title.')], {});
      const first = await ask([user('Work.')]);
      await Promise.all([loop([user('Help with one.')]), loop([user('Help with two.')])]);
      const history = await loop([user('Work.'), first, ...act(first)]);
      const summary = await ask([user(`Summarise ${history.length} messages.`)], {});
      await loop([user(`So far: ${summary.content}`)]);
    }),
  });
  const { sequences, tokens, result, id } = played;
  expect(sequences.map(({ kind }) => kind)).toEqual([
    'title',
    'main',
    'subagent',
    'subagent',
    'summary',
    'restart',
  ]);
  expect(tokens).toEqual({ ...sequences[1], other_sequences: 5, turns: [1, 6, 7] });
  expectExactSequences(played);
  expect(sequences[2].weight_spans.map(({ version }) => version)).toEqual(['2', '1']);
  for (const sequence of [sequences[0], tokens, sequences[5]])
    expect((await routedExperts(sequence)).values).toEqual(
      routingRows(0, sequenceOf(sequence).length - 1, 1, engine),
    );

  const total = (pick) => sequences.flatMap(pick).reduce((sum, value) => sum + value, 0);
  const trained = total((each) => each.response_mask);
  expect(result.program.main_share).toBeCloseTo(tokens.response_mask.filter(Boolean).length / trained);
  expect(result.credit.blocks).toMatchObject([{ start_step: 6, end_step: 6, delta: 1 }]);
  expect(tokens.credit.localized.findIndex(Boolean)).toBe(tokens.turn_spans[1][0]);
  for (const arm of ['localized', 'broadcast'])
    expect(total((each) => each.credit[arm])).toBeCloseTo(0.1 * trained);

  const { stdout } = await deployment.cli(['show', id]).exited;
  expect(stdout).toMatch(
    /Turn 0 \(title, sequence 0\)\n {2}A greeting[^]*Turn 6\n {2}> bash .*hello.*\n {2}changed: hello.txt[^]*The program's log\n {2}null[^]*6 sequences/,
  );
  const out = tempDir();
  await deployment.cli(['export', id, '--format', 'atif', '--out', out]).exited;
  const atif = JSON.parse(readFileSync(join(out, `${id}.json`), 'utf8'));
  const acted = atif.steps.filter(({ source }) => source === 'agent');
  expect(acted).toHaveLength(result.turns);
  expect(acted[6].observation.results).toEqual([
    { source_call_id: acted[6].tool_calls[0].tool_call_id, content: '' },
  ]);
  expect(atif.extra.program.log).toBe('null\n');
});

test('a pruned history is a sequence of its own, in which the earlier replies are not trained again', async () => {
  const played = await trial(sglang, [calling('echo long'), calling('true'), saying('Done.')], {
    agent: nodeProgram(async ({ ask, act, user }) => {
      const messages = [user('Work.')];
      for (let turn = 0; turn < 3; turn++) {
        if (turn === 2) messages[2].content = '[pruned]';
        const reply = await ask(messages);
        messages.push(reply, ...act(reply));
      }
    }),
  });
  expect(shapeOf(played)).toEqual([
    ['main', 0, 1],
    ['restart', 2],
  ]);
  expect(decode(played.sequences[1].prompt_ids)).toContain('[pruned]');
  expectExactSequences(played);
});

test('a subagent that a limit interrupts does not become the main sequence', async () => {
  const played = await trial(sglang, (_, index) => calling(index === 0 ? 'Say "hi" to all.' : 'true'), {
    agent: nodeProgram(
      async ({ ask, user, loop }) => {
        const [call] = (await ask([user('Work.')])).tool_calls;
        await loop([user(JSON.parse(call.function.arguments).command)]);
      },
      { max_turns: 4 },
    ),
  });
  expect(shapeOf(played)).toEqual([
    ['main', 0],
    ['subagent', 1, 2, 3],
  ]);
});

test("an engine's abort is not seen by the program", async () => {
  const { ids } = calling(HELLO);
  const script = [
    { ids: ids.slice(0, 9), aborted: true },
    { ids: ids.slice(9), version: 2 },
    saying('Done.'),
  ];
  const { result, tokens } = await trial(sglang, script, { agent: nodeProgram(LOOP) });
  expect(result).toMatchObject({ reward: 1, turns: 2, program: { returncode: 0 } });
  expect(tokens.weight_spans.slice(0, 2)).toEqual([
    { start: 0, end: 9, version: '1' },
    { start: 9, end: ids.length, version: '2' },
  ]);
});

test("each of a task's steps starts the program anew", async () => {
  const step = (name) => ({
    [`steps/${name}/instruction.md`]: `Step ${name}.`,
    [`steps/${name}/tests/test.sh`]: `#!/bin/bash\n[[ -e ${name} ]]; echo $((!$?)) >"$TRIALFLOW_LOGS_DIR/verifier/reward.txt"\n`,
  });
  deployment.addTask('steps', {
    'task.toml': '[[steps]]\nname = "one"\n[[steps]]\nname = "two"\n',
    ...step('one'),
    ...step('two'),
  });
  const script = (call) =>
    turnOf(call) > 0 ? saying('Done.') : calling(`touch ${/Step (\w+)/.exec(decode(call.prompt))[1]}`);
  const agent = nodeProgram(({ loop, user, sh }) => loop([user(sh('cat "$TRIALFLOW_INSTRUCTION_FILE"'))]));
  const played = await trial(sglang, script, { task: 'steps', agent });
  expect(played.result).toMatchObject({ reward: 1, turns: 4 });
  expect(shapeOf(played)).toEqual([
    ['main', 0, 1],
    ['restart', 2, 3],
  ]);
  expectExactSequences(played);
});
