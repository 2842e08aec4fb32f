import { describe, expect, test } from '@jest/globals';
import { join } from 'node:path';
import { actionPattern, textActions } from '../../../activities/agent/actions';
import { agentLimits, timeoutsUnder, underConfig } from '../../../core/agent-config';
import { compileJinja } from '../../../activities/agent/mini/jinja';
import { loadAgentConfig } from '../../../activities/agent/mini/load';
import { Templates } from '../../../activities/agent/mini/templates';
import { parseTrialRequest } from '../../../core/request-checks';
import { tempDir, writeFiles } from '../../support/tasks';
import { CASES, VARIABLES } from './jinja-cases';

const saved = (content) =>
  join(writeFiles(join(tempDir(), 'mes configs é'), { 'agent.yaml': content }), 'agent.yaml');
const load = (content, sandbox?) => loadAgentConfig([saved(content)], sandbox);
const request = (fields = {}) => parseTrialRequest({ task: 't', ...fields }, { replay: true });

const V2 = `agent:
  system_template: |
    Tu es là.

    Work in {{ cwd }}.
  step_limit: 250
  cost_limit: 3.
  wall_time_limit_seconds: 900
environment:
  environment_class: docker
  cwd: /testbed
  timeout: 60
  env: { PAGER: cat, TQDM_DISABLE: 1, PIP_PROGRESS_BAR: off }
model:
  observation_template: '{{ output.returncode }}|{{ output.exception_info }}|{{ output.output }}'
  model_kwargs: { api_key: sk-secret }
`;
const V1 = `agent:
  action_observation_template: '{{ output.action }} gave {{ output.output }}'
  timeout_template: "{{ action['action'] }} hung after {{ output }}"
  step_limit: 0.
`;

describe('a template', () => {
  test.each(CASES)('%s as Jinja2 does', (_what, source, expected) => {
    expect(compileJinja(source)(VARIABLES)).toBe(expected);
  });

  test.each(['{{ absent }}', '{% if map.absent %}{% endif %}', '{{ absent.x is defined }}'])(
    '%s is an error',
    (source) => {
      expect(() => compileJinja(source)(VARIABLES)).toThrow(/absent' is undefined/);
    },
  );
});

describe('a config', () => {
  test('of v2 sets the sandbox, the shell and the limits, and keeps no key', () => {
    const { agent, sandbox, ignored } = load(V2);
    expect({ sandbox, ignored }).toEqual({ sandbox: 'docker', ignored: ['agent.cost_limit'] });
    expect(agent).toMatchObject({
      major: 2,
      actions: 'tool',
      agent_timeout_sec: 900,
      max_format_errors: 3,
      cwd: '/testbed',
      env: { PAGER: 'cat', TQDM_DISABLE: '1', PIP_PROGRESS_BAR: 'off' },
      interpreter: ['bash', '-lc'],
    });
    expect(JSON.stringify(agent)).not.toContain('sk-secret');
    expect(agentLimits(request({ agent: { max_turns: 5 } }), agent)).toEqual({
      actions: 'tool',
      max_turns: 5,
      command_timeout_sec: 60,
    });
  });

  test("gives its time limit to each of a task's steps", () => {
    const own = { agent_sec: 5, verifier_sec: 1 };
    expect(timeoutsUnder(load(V2).agent, { ...own, build_sec: 1, steps: [own, own] })).toMatchObject({
      agent_sec: 1800,
      steps: [{ agent_sec: 900 }, { agent_sec: 900 }],
    });
  });

  test('of v1 takes text, with no limit on turns or mistakes', () => {
    expect(load(V1).agent).toMatchObject({
      major: 1,
      actions: 'text',
      max_turns: 10_000,
      max_format_errors: 0,
    });
  });

  test('gives each version its own variables', () => {
    const observe = (source, more) =>
      new Templates(load(source).agent, () => ({
        task: '',
        n_model_calls: 1,
        elapsed_seconds: 0,
      })).observation({
        ...{ command: 'ls', output: 'a\r\nb\r', returncode: 0, timed_out: false, out_of_memory: false },
        ...more,
      });
    const timeout = { timed_out: true, returncode: -1, output: 'a' };
    expect([observe(V1, {}), observe(V1, timeout), observe(V2, {})]).toEqual([
      'ls gave a\nb\n',
      'ls hung after a',
      '0||a\nb\n',
    ]);
    expect(observe(V2, timeout)).toMatch(/^-1\|The command timed out.*\|a$/);
  });

  test.each([
    ['its model class', 'model: { model_class: litellm_textbased }', '```mswea_bash_command\nls\n```'],
    [
      'its prompt',
      'agent: { system_template: "Write ```mswea_bash_command blocks." }',
      '```mswea_bash_command\nls\n```',
    ],
    ['its pattern', "model: { action_regex: '(?i)<RUN>(?P<code>.*?)</run>' }", '<run>\nls\n</run>'],
  ])('of v2 takes text when %s says so', (_how, source, content) => {
    const { actions, action_regex } = load(source).agent;
    expect(actions).toBe('text');
    const message = { role: 'assistant', content: `\`\`\`bash\nnot this\n\`\`\`\n${content}` };
    expect(textActions(message, actionPattern(action_regex))).toEqual([{ command: 'ls' }]);
  });

  test.each([
    ['singularity', 'apptainer'],
    ['swerex_docker', 'swerex'],
    ['minisweagent.environments.extra.bubblewrap.BubblewrapEnvironment', 'bubblewrap'],
  ])('with environment_class %s names the sandbox %s, unless the flag names one', (name, sandbox) => {
    const source = `environment: { environment_class: ${name} }`;
    expect([load(source).sandbox, load(source, 'local').sandbox]).toEqual([sandbox, 'local']);
  });

  test('turns the network off for every request, and names the run_args that it leaves out', () => {
    const { agent, ignored } = load(
      'environment: { run_args: [--rm, --network, none, -e, KEY=secret, --cpus=2] }',
    );
    expect(underConfig(request({ guards: { no_network: false } }), agent).guards.no_network).toBe(true);
    expect(ignored).toEqual(['environment.run_args (-e, --cpus)']);
  });

  test('is laid over the one before it', () => {
    const { agent } = loadAgentConfig([
      saved(V2),
      saved('environment: { timeout: 5, env: { PAGER: less } }'),
    ]);
    expect(agent).toMatchObject({
      cwd: '/testbed',
      command_timeout_sec: 5,
      env: { PAGER: 'less', TQDM_DISABLE: '1' },
    });
  });

  test.each([
    ['a byte order mark and CRLF', `\uFEFF${V2.replaceAll('\n', '\r\n')}`],
    ['UTF-16', Buffer.from(`\uFEFF${V2}`, 'utf16le')],
    ['blank lines, a document marker and an empty section', `\n\n---\n${V2}\nrun:\n\n`],
  ])('with %s loads as the clean file does', (_how, content) => {
    expect(load(content)).toEqual(load(V2));
  });

  test.each([
    [
      V2.replace('{{ cwd }}', '{{ cdw }}'),
      /yaml:2: agent.system_template cannot be rendered: 'cdw' is undefined/,
    ],
    [V2.replace('{{ cwd }}', '{% if %}'), /yaml:2: agent.system_template cannot be rendered/],
    [V2.replace('60', '1m'), /yaml:12: environment.timeout must be a number/],
    [V2.replace('PAGER', 'A B'), /yaml:13: environment.env.A B must be a variable's name/],
    [V2.replace('docker', 'swerex_modal'), /yaml:10: .*"swerex_modal".*--sandbox/],
    [V2.replace('docker', 'docker.'), /yaml:10: .*"docker."/],
    [V2.replace('  cwd', '\tcwd'), /agent.yaml: Tabs .* line 11/],
    [Buffer.from(V2, 'latin1'), /agent.yaml: it is not UTF-8 text, at line 3/],
    [
      "\nmodel: { action_regex: '(a)(b)' }",
      /yaml:2: model.action_regex cannot be used: .*more than one group/,
    ],
    ['run: { env_startup_command: make }', /yaml:1: run.env_startup_command is not supported/],
    ['tools: []', /agent.yaml: must hold the sections/],
    ['', /agent.yaml: must hold the sections/],
    [`# ${'x'.repeat(2 ** 20)}`, /larger than 1 MiB/],
  ])('is refused with file, line and cause (%#)', (content, message) => {
    expect(() => load(content)).toThrow(message);
  });

  test.each([
    { sandbox: 'local' },
    { agent: { config: '/etc/x.yaml' } },
    { agent: { cwd: '/' } },
    { agent_config: {} },
  ])('cannot come from a request: %j', (fields) => expect(() => request(fields)).toThrow(/Unrecognized key/));
});
