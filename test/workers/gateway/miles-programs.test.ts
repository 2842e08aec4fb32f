import { afterAll, beforeAll, describe, expect, test } from '@jest/globals';
import { join } from 'node:path';
import { MilesSessionPolicy } from '../../../activities/policy/miles-session';
import { trialRequestSchema } from '../../../core/request';
import { gate } from '../../activities/policy/rig';
import { nodeProgram } from '../../activities/programs/support';
import { Deployment } from '../../support/deployment';
import { runCli } from '../../support/processes';
import { tempDir, writeFiles } from '../../support/tasks';
import { startSessionServer, wordsOf, type Sampling } from './miles-session';

const SOLVE = 'echo hello >hello.txt';
const deployment = new Deployment({ sandbox: 'local' });
type Server = Awaited<ReturnType<typeof startSessionServer>>;
let v1: Server, v2: Server;

beforeAll(async () => {
  [v1, v2] = await Promise.all([startSessionServer('v1'), startSessionServer('v2')]);
  await deployment.start();
});
afterAll(async () => {
  v1.close();
  v2.close();
  await deployment.close();
});

const openingOf = ({ body }: Sampling): string => body.messages[0].content;
function script(call: Sampling) {
  if (openingOf(call).includes('title')) return { says: 'A greeting' };
  if (openingOf(call) === 'Help.') return ['echo help'][call.turn] ?? { says: 'Helped.' };
  return ['ls', SOLVE][call.turn] ?? { says: 'Done.' };
}
const MAIN = ['ls', SOLVE, 'Done.'];

/** Like Claude Code, it adds a user's message after the tools' answers. */
const DELEGATES = async ({ ask, act, user, loop }) => {
  await ask([user('Give a title.')], {});
  const first = await ask([user('Work.')]);
  await loop([user('Help.')]);
  await loop([user('Work.'), first, ...act(first), user('A reminder.')]);
};

let installed = 0;
async function run(server: Server, sample: Parameters<Server['open']>[0], main: (client) => unknown) {
  const agent_name = `mine-${installed++}`;
  const entry = { [`${agent_name}.yaml`]: JSON.stringify({ command: nodeProgram(main).command }) };
  const file = join(writeFiles(tempDir(), entry), `${agent_name}.yaml`);
  await runCli(['agents', 'install', file, '--data-dir', deployment.dataDir]);
  const { session, body } = server.open(sample, { agent_name });
  const opened = server.sessions.length;
  const answer = (await deployment.http('POST', '/run', body)).body;
  expect(answer).toMatchObject({ reward: 1, exit_status: 'Submitted' });
  expect(session.mismatches).toBe(0);
  return { session, answer, scratch: server.sessions.slice(opened) };
}

describe('a session that records one conversation', () => {
  test("holds the program's main one, whatever comes before it or in between", async () => {
    const { session, answer, scratch } = await run(v1, script, DELEGATES);
    expect(session.commands).toEqual(MAIN);
    expect(scratch.flatMap(({ commands }) => commands)).toEqual(['echo help', 'Helped.']);
    expect(scratch.map(({ isDeleted }) => isDeleted)).toEqual([true, true]);
    expect(answer.agent_metrics).toMatchObject({ turns: 6, untrained_token_share: 0.5 });
  });

  test('is not kept by a title that is still being sampled when the first turn is asked for', async () => {
    const [titling, working] = [gate(), gate()];
    const { session } = await run(
      v1,
      async (call) => {
        if (openingOf(call).includes('title')) await (titling.open(), working.opened);
        if (openingOf(call) === 'Working.') working.open();
        return openingOf(call) === 'Titling?' ? titling.opened.then(() => 'true') : script(call);
      },
      async ({ ask, user, loop }) => {
        // These are marked, so they pass by the record. They only put the other two in order.
        const tell = (words) => ask([user(words)], {}, { headers: { 'x-openai-subagent': 'x' } });
        const title = ask([user('Give a title.')], {});
        await tell('Titling?');
        await Promise.all([title, loop(), tell('Working.')]);
      },
    );
    expect(session.commands).toEqual(MAIN);
  });

  test('is not taken by a title that follows the first turn', async () => {
    const { session } = await run(v1, script, async ({ ask, act, user, loop }) => {
      const first = await ask([user('Work.')]);
      await ask([user('Give a title.')], {});
      await loop([user('Work.'), first, ...act(first)]);
    });
    expect(session.commands).toEqual(MAIN);
  });

  test('drops the replies that the program threw away, the first among them, after a lost answer too', async () => {
    const { session, scratch } = await run(
      v1,
      ({ sample, drop }) => (
        sample === 0 && drop(),
        ['bad', 'ls', 'worse', SOLVE][sample] ?? { says: 'Done.' }
      ),
      async ({ ask, act, user, loop }) => {
        await ask([user('Work.')]);
        const messages = [user('Work.'), user('That was malformed.')];
        const first = await ask(messages);
        messages.push(first, ...act(first));
        await ask(messages);
        await loop([...messages, user('So was that.')]);
      },
    );
    expect([session.commands, session.requests, scratch]).toEqual([MAIN, 5, []]);
  });

  test('does not answer a lost request with the reply to another for the same turn', async () => {
    const { session, body } = v1.open(script);
    const chat = session.chat.bind(session);
    let arrived = 0;
    // The agent's first request is lost on its way, so the session still holds the title.
    session.chat = async (asked, response) => (++arrived === 2 ? response.destroy() : chat(asked, response));
    await deployment.run('lost', {
      agent: nodeProgram(DELEGATES),
      policy: { base_url: body.base_url, model: 'm' },
    });
    expect(session.commands).toEqual(MAIN);
  });
});

describe('a session that is a tree', () => {
  const ALL = ['A greeting', 'ls', 'echo help', 'Helped.', SOLVE, 'Done.'];

  test('takes every conversation', async () => {
    const { session, scratch } = await run(v2, script, DELEGATES);
    expect([session.nodes.map(wordsOf), scratch]).toEqual([ALL, []]);
  });

  test('ends a run before its cap on replies would fail the trial', async () => {
    const { base_url } = v2.open(script).body;
    const spec = trialRequestSchema.parse({ task: 'hello', policy: { base_url, model: 'm' } }).policy;
    const policy = new MilesSessionPolicy({ spec, key: undefined, trialId: 't', onRetry() {} });
    const { signal } = new AbortController();
    expect(await policy.recordsOneConversation(signal)).toBe(false);
    const ask = (turn: number) =>
      policy.reply({
        ...{ turn, messages: [{ role: 'user', content: 'Work.' }], replies: [], tools: undefined },
        ...{ maxTokens: 100, mayHaveBeenSent: false, signal, beforeCall: async () => 60_000 },
      });
    expect([await ask(999), await ask(1000)]).toMatchObject([{ reply: {} }, { stop: 'max_turns' }]);
  });

  test('samples nothing twice when every answer is lost', async () => {
    const { session } = await run(v2, (call) => (call.drop(), script(call)), DELEGATES);
    expect(session.nodes.map(wordsOf)).toEqual(ALL);
  });

  test('goes on when another conversation hides the record of a lost answer', async () => {
    const [lost, hidden] = [gate(), gate()];
    let isFirst = true;
    const { session } = await run(
      v2,
      async (call) => {
        if (openingOf(call) === 'Work.' && call.turn === 1 && isFirst) {
          isFirst = false;
          lost.open();
          await hidden.opened;
          call.drop();
          return { status: 503, body: {} };
        }
        if (openingOf(call) === 'Help.') await lost.opened;
        if (openingOf(call) === 'Help.' && call.turn === 1) hidden.open();
        return script(call);
      },
      ({ user, loop }) => Promise.all([loop(), loop([user('Help.')])]),
    );
    expect(session.nodes.map(wordsOf).sort()).toEqual(ALL.slice(1).sort());
  });
});
