/** Reads mini-swe-agent's YAML configs as they are. */
import { InputError, messageOf } from '../../../core/errors';
import { MAX_TURNS } from '../../../core/request';
import { readYaml, type YamlFile } from '../../../system/yaml';
import { actionPattern } from '../actions';
import type { AgentConfig, TemplateName } from '../../../core/agent-config';
import { merged, SECTION_NAMES, sectionsSchema, unreadKeys, type Sections } from './sections';
import { TemplateError, tryTemplates } from './templates';

/** By `environment_class`, in its short form or as the last part of a Python path. */
const SANDBOXES = new Map([
  ['docker', 'docker'],
  ['local', 'local'],
  ['bubblewrap', 'bubblewrap'],
  ['singularity', 'apptainer'],
  ['swerexdocker', 'swerex'],
]);

const V1_KEYS = ['action_observation_template', 'timeout_template', 'format_error_template', 'action_regex'];
const FENCES = { 1: '```bash', 2: '```mswea_bash_command' };
const DEFAULT_VARIABLES = { step_limit: 0, cost_limit: 3, wall_time_limit_seconds: 0, timeout: 30, cwd: '' };

type Key = [section: (typeof SECTION_NAMES)[number], key: string];

export interface LoadedConfig {
  agent: AgentConfig;
  sandbox: string | undefined;
  /** For `trialflow run`. A server's requests bring their own policy. */
  model: Pick<Sections['model'], 'model_name' | 'model_kwargs'>;
  /** The keys that have no effect. */
  ignored: string[];
}

function readSections(file: string): { yaml: YamlFile; sections: Sections } {
  const yaml = readYaml(file, 'agent config', '--agent-config');
  const { data: sections, error } = sectionsSchema.safeParse(yaml.value);
  if (error) {
    const problems = error.issues.slice(0, 5).map((issue) => {
      const { message } = (issue.code === 'invalid_key' ? issue.issues[0] : undefined) ?? issue;
      return [`${yaml.locate(issue.path)}:`, issue.path.join('.'), message].filter(Boolean).join(' ');
    });
    throw new InputError(`${problems.join('; ')}.`);
  }
  if (SECTION_NAMES.every((name) => Object.keys(sections[name]).length === 0))
    throw new InputError(`${file}: must hold the sections "agent:", "environment:" or "model:".`);
  return { yaml, sections };
}

const templateKeys = (major: 1 | 2): Record<TemplateName, Key> => ({
  system: ['agent', 'system_template'],
  instance: ['agent', 'instance_template'],
  observation: major === 1 ? ['agent', 'action_observation_template'] : ['model', 'observation_template'],
  timeout: ['agent', 'timeout_template'],
  format_error: [major === 1 ? 'agent' : 'model', 'format_error_template'],
});

const NO_NETWORK = /(^| )--net(work)?[ =]none(?= |$)/g;
const runArgsOf = ({ run_args = [] }: Sections['environment']): string =>
  run_args.filter((arg) => arg !== '--rm').join(' ');

const className = ({ environment_class }: Sections['environment']): string | undefined =>
  environment_class?.toLowerCase().replace(/^.*\.(?=.)|_|(?<=.)environment$/g, '');

function agentConfigOf(sections: Sections): AgentConfig {
  const { agent, environment, model } = sections;
  const major = V1_KEYS.some((key) => key in agent) ? 1 : 2;
  const templates = Object.fromEntries(
    Object.entries(templateKeys(major)).flatMap(([name, [section, key]]) => {
      const source = sections[section][key];
      return typeof source === 'string' ? [[name, source]] : [];
    }),
  );
  const regex = major === 1 ? agent.action_regex : model.action_regex;
  // v2's own text configs leave the model class to the command line, so their prompts have to tell.
  const isText =
    major === 1 ||
    regex !== undefined ||
    /textbased/i.test(model.model_class ?? '') ||
    Object.values(templates).some((source) => source.includes(FENCES[2]));
  // `model_kwargs` may hold a key.
  const settings = Object.entries({ ...agent, ...environment, ...model }).filter(
    ([key]) => !key.endsWith('_template') && key !== 'model_kwargs',
  );
  return {
    major,
    templates,
    variables: { ...DEFAULT_VARIABLES, ...Object.fromEntries(settings) },
    actions: isText ? 'text' : 'tool',
    action_regex: regex ?? (isText ? `${FENCES[major]}\\s*\\n(.*?)\\n\`\`\`` : undefined),
    max_turns: agent.step_limit === 0 ? MAX_TURNS : agent.step_limit,
    command_timeout_sec: environment.timeout,
    agent_timeout_sec: agent.wall_time_limit_seconds || undefined,
    max_format_errors: agent.max_consecutive_format_errors ?? (major === 1 ? 0 : 3),
    no_network: runArgsOf(environment).search(NO_NETWORK) >= 0,
    cwd: environment.cwd || undefined,
    env: environment.env ?? {},
    forward_env: environment.forward_env ?? [],
    // Its Docker environment uses a login shell, which is what activates conda in SWE-bench's images.
    interpreter:
      environment.interpreter ?? (className(environment) === 'docker' ? ['bash', '-lc'] : undefined),
  };
}

/** `sandbox` is the one that the command line names. Throws an InputError that names file, line and cause. */
export function loadAgentConfig(files: string[], sandbox?: string): LoadedConfig {
  const read = files.map(readSections);
  const sections = read.map((file) => file.sections).reduce(merged);
  const refusal = ([section, key]: Key, why: string): InputError => {
    const where = read.findLast((file) => key in file.sections[section])?.yaml.locate([section, key]);
    return new InputError(`${where ?? files.join(', ')}: ${section}.${key} ${why}.`);
  };

  const agent = agentConfigOf(sections);
  try {
    tryTemplates(agent);
    if (agent.action_regex !== undefined) actionPattern(agent.action_regex);
  } catch (error) {
    throw error instanceof TemplateError
      ? refusal(templateKeys(agent.major)[error.template], `cannot be rendered: ${error.reason}`)
      : refusal(
          [agent.major === 1 ? 'agent' : 'model', 'action_regex'],
          `cannot be used: ${messageOf(error)}`,
        );
  }

  const named = className(sections.environment);
  const chosen = sandbox ?? SANDBOXES.get(named ?? '');
  if (named && chosen === undefined)
    throw refusal(
      ['environment', 'environment_class'],
      `is ${JSON.stringify(sections.environment.environment_class)}, which trialflow does not have. Choose a sandbox with --sandbox`,
    );
  // Only their names, since a value may be a secret.
  const runArgs =
    runArgsOf(sections.environment)
      .replace(NO_NETWORK, '')
      .match(/(?<=^| )--?[a-z][\w-]*/g) ?? [];
  const ignored = [
    ...unreadKeys(sections),
    ...(runArgs.length > 0 ? [`environment.run_args (${runArgs.join(', ')})`] : []),
  ];
  const { model_name, model_kwargs } = sections.model;
  return { agent, sandbox: chosen, model: { model_name, model_kwargs }, ignored };
}
