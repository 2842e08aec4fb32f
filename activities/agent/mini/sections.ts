/** The keys of mini-swe-agent's YAML, v1 and v2, that trialflow reads. */
import { z } from 'zod';
import { MAX_SECONDS } from '../../../core/deadlines';
import { variableName } from '../../../core/inputs';
import { MAX_TURNS } from '../../../core/request';

const text = z.string('must be text');
const words = z.array(z.coerce.string(), 'must be a list');
const number = z.preprocess(
  // Pydantic takes a quoted number too.
  (value) => (typeof value === 'string' && /^\d+(\.\d*)?$/.test(value) ? Number(value) : value),
  z.number('must be a number').min(0, 'must not be negative'),
);
const whole = number.refine(Number.isInteger, 'must be a whole number');
const seconds = number.refine((value) => value <= MAX_SECONDS, `must be at most ${MAX_SECONDS} seconds`);
const scalar = z.union([z.string(), z.number(), z.boolean()], 'must be text or a number').transform(String);

/** A key without a value counts as absent. */
const section = <Shape extends z.ZodRawShape>(shape: Shape) =>
  z.preprocess(
    (value) =>
      typeof value === 'object' && !Array.isArray(value)
        ? Object.fromEntries(Object.entries(value ?? {}).filter(([, item]) => item !== null))
        : (value ?? {}),
    z.looseObject(shape, 'must hold keys and values').partial(),
  );

const SHAPES = {
  agent: {
    system_template: text,
    instance_template: text,
    step_limit: whole.refine((value) => value <= MAX_TURNS, `must be at most ${MAX_TURNS}`),
    wall_time_limit_seconds: seconds,
    max_consecutive_format_errors: whole,
    // v1 keeps these here, and v2 under `model`.
    action_observation_template: text,
    timeout_template: text,
    format_error_template: text,
    action_regex: text,
  },
  environment: {
    environment_class: text,
    cwd: text,
    env: z.record(variableName, scalar, 'must hold names and values'),
    forward_env: z.array(variableName, 'must be a list'),
    timeout: seconds.refine((value) => value > 0, 'must be above 0'),
    interpreter: words.min(1, 'must name a program'),
    run_args: words,
  },
  model: {
    observation_template: text,
    format_error_template: text,
    action_regex: text,
    model_class: text,
    model_name: text,
    model_kwargs: z.preprocess(
      // v1's roulette lists several models here.
      (value) => (Array.isArray(value) ? {} : value),
      z.record(z.string(), z.unknown(), 'must hold keys and values'),
    ),
  },
};

export const sectionsSchema = z.looseObject(
  {
    agent: section(SHAPES.agent),
    environment: section(SHAPES.environment),
    model: section(SHAPES.model),
    run: section({
      env_startup_command: z.literal('', "is not supported. Move the command into the task's Dockerfile"),
    }),
  },
  'must hold the sections "agent:", "environment:" or "model:"',
);
export type Sections = z.output<typeof sectionsSchema>;

export const SECTION_NAMES = ['agent', 'environment', 'model'] as const;

/** Later keys win, as with mini-swe-agent's repeated `-c`. */
export function merged(first: Sections, second: Sections): Sections {
  return {
    ...first,
    ...second,
    agent: { ...first.agent, ...second.agent },
    environment: {
      ...first.environment,
      ...second.environment,
      env: { ...first.environment.env, ...second.environment.env },
    },
    model: {
      ...first.model,
      ...second.model,
      model_kwargs: { ...first.model.model_kwargs, ...second.model.model_kwargs },
    },
  };
}

/** The keys that are there and that nothing reads. */
export function unreadKeys(sections: Sections): string[] {
  const unknown = (values: object, known: object): string[] =>
    Object.keys(values).filter((key) => !Object.hasOwn(known, key));
  return [
    ...unknown(sections, sectionsSchema.shape),
    ...SECTION_NAMES.flatMap((name) => unknown(sections[name], SHAPES[name]).map((key) => `${name}.${key}`)),
  ];
}
