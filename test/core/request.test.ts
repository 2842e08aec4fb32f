import { describe, expect, test } from '@jest/globals';
import { agentLimits } from '../../core/agent-config';
import { InputError } from '../../core/errors';
import { parseTrialRequest } from '../../core/request-checks';
import { parseTrialId } from '../../core/request';

const policy = { base_url: 'http://127.0.0.1:8000/v1', model: 'm' };
const parse = (fields, origin = {}) => parseTrialRequest({ task: 'fix-parser', policy, ...fields }, origin);

describe('a request', () => {
  test('gets the documented defaults', () => {
    expect(agentLimits(parse({}))).toEqual({ actions: 'tool', max_turns: 100, command_timeout_sec: 30 });
    expect(parse({ credit: {} })).toMatchObject({
      agent: { name: 'bash' },
      policy: { api: 'chat', sampling: {} },
      verify: 'task',
      credit: {
        rule: 'strict',
        blocks: 'one',
        utility: 'report',
        w_f: 0.5,
        w_g: 0.5,
        lambda: 0.1,
        cap: 2,
        control: true,
      },
    });
    expect(parse({}).credit).toBeUndefined();
  });

  test('parses to itself a second time, as it must after a trip through the history', () => {
    const spec = parse({ credit: {}, labels: { run: 'exp-7' }, tool_selection: ['bash'] });
    expect(parseTrialRequest(JSON.parse(JSON.stringify(spec)), {})).toEqual(spec);
  });

  test('needs a policy only for an agent that has one', () => {
    expect(() => parse({ policy: undefined })).toThrow('needs a "policy"');
    expect(parse({ policy: undefined, agent: { name: 'oracle' } }).agent.name).toBe('oracle');
    expect(parse({ policy: undefined }, { replay: true }).agent.name).toBe('bash');
  });

  test.each([
    [{ task: undefined }, 'task'],
    [{ task: '../secret' }, 'task: must name a folder inside'],
    [{ task: '/etc' }, 'task: must name a folder inside'],
    [{ taks: 'x' }, 'taks'],
    [{ agent: { name: '../bash' } }, /agent\.name.*small letters/],
    [{ agent: { name: 'program' } }, 'agent.command'],
    [{ agent: { name: 'codex', command: 'codex' } }, 'agent.command'],
    [{ agent: { max_turns: 0 } }, 'agent.max_turns'],
    [{ policy: { ...policy, api_key: 'x' } }, 'api_key'],
    [{ policy: { ...policy, base_url: 'localhost:8000' } }, 'policy.base_url'],
    [{ policy: { ...policy, base_url: 'http://me:word@127.0.0.1/v1' } }, 'no credentials'],
    [{ policy: { ...policy, sampling: { messages: [] } } }, 'policy.sampling.messages'],
    [{ limits: { agent_timeout_sec: 'abc' } }, 'limits.agent_timeout_sec'],
    [
      { limits: { agent_timeout_sec: 5400, client_timeout_sec: 3600 } },
      /client_timeout_sec \(3600 s\).*agent_timeout_sec \(5400 s\)/,
    ],
    [{ credit: { cap: 0 } }, 'credit.cap'],
    [{ labels: { 'a b': 'c' } }, 'labels.a b'],
  ])('with %j is refused, naming %s', (fields, named) => {
    expect(() => parse(fields)).toThrow(InputError);
    expect(() => parse(fields)).toThrow(named);
  });

  test("is checked against the server's backstop", () => {
    const timeouts = { backstop_sec: 600, host_grace_sec: 300 };
    expect(() => parse({ limits: { agent_timeout_sec: 600 } }, { timeouts })).toThrow(
      'AGENT_TRIAL_TIMEOUT (600 s)',
    );
  });
});

test('an id must be fit for a file name and a container name', () => {
  expect(parseTrialId('run-7_a.0')).toBe('run-7_a.0');
  for (const id of ['', '..', 'a/b', '-a', 'a b', 'a\n', 'a'.repeat(161), 7])
    expect(() => parseTrialId(id)).toThrow('Invalid id');
});
