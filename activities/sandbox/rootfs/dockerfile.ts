/** Reads a Dockerfile, for building without Docker. */
import { jsonOrNull } from '../../../core/parse';

export interface Instruction {
  line: number;
  /** In capitals. */
  name: string;
  /** The values of a repeated flag are joined with a space. */
  flags: Record<string, string>;
  /** What follows the flags, with continued lines joined. */
  text: string;
  heredocs: Heredoc[];
}

export interface Heredoc {
  name: string;
  body: string;
  /** Whether its name was quoted, which turns variables off. */
  literal: boolean;
}

export class InstructionError extends Error {}

/** The flags that each instruction may have. Any other instruction or flag is refused. */
const KNOWN: Record<string, string[] | undefined> = {
  FROM: ['platform'],
  RUN: ['mount'],
  COPY: ['chown', 'chmod', 'link', 'from'],
  ADD: ['chown', 'chmod', 'link'],
  HEALTHCHECK: ['interval', 'timeout', 'start-period', 'start-interval', 'retries'],
  ...Object.fromEntries(
    'ARG ENV WORKDIR USER SHELL ENTRYPOINT CMD LABEL MAINTAINER EXPOSE VOLUME STOPSIGNAL'
      .split(' ')
      .map((name) => [name, []]),
  ),
};

const isBlank = (line: string): boolean => /^\s*(#|$)/.test(line);

export function parseDockerfile(source: string): Instruction[] {
  const lines = source.split('\n');
  const instructions: Instruction[] = [];
  for (let at = 0; at < lines.length; at++) {
    let joined = lines[at] ?? '';
    if (isBlank(joined)) continue;
    const line = at + 1;
    while (/\\\s*$/.test(joined)) {
      do at++;
      while (at < lines.length && isBlank(lines[at] ?? ''));
      joined = joined.replace(/\\\s*$/, '') + (lines[at] ?? '');
    }
    const [, word = '', options = '', text = ''] = /^\s*(\S*)\s*((?:--\S+\s+)*)(.*?)\s*$/s.exec(joined) ?? [];
    const name = word.toUpperCase();
    const flags: Record<string, string> = {};
    for (const [, key = '', value = ''] of options.matchAll(/--([a-z-]+)=?(\S*)/g))
      flags[key] = Object.hasOwn(flags, key) ? `${flags[key]} ${value}` : value;
    const heredocs: Heredoc[] = [];
    for (const token of ['RUN', 'COPY', 'ADD'].includes(name) ? splitWords(text) : []) {
      const [, dash, quote, end] = /^\d*<<(-?)(["']?)([A-Za-z_][\w.-]*)\2$/.exec(token) ?? [];
      if (end === undefined) continue;
      let body = '';
      while (++at < lines.length) {
        const content = dash ? lines[at]?.replace(/^\t+/, '') : lines[at];
        if (content === end) break;
        body += `${content}\n`;
      }
      heredocs.push({ name: end, body, literal: quote !== '' });
    }
    instructions.push({ line, name, flags, text, heredocs });
  }
  return instructions;
}

/** What a Dockerfile uses that this builder lacks. */
export function unbuildable(instructions: Instruction[]): string[] {
  const first = instructions.find(({ name }) => name === 'FROM');
  if (!first) return ['a Dockerfile without FROM'];
  return instructions.flatMap((instruction) => {
    const { line, name, flags, text } = instruction;
    const unknown = Object.keys(flags).find((flag) => !KNOWN[name]?.includes(flag));
    // A cache only saves time, so a build does without it.
    const mount = flags.mount?.split(' ').find((value) => !/\btype=cache\b/.test(value));
    const gaps = [
      !KNOWN[name] && name,
      unknown !== undefined && `${name} --${unknown}`,
      name === 'FROM' && instruction !== first && 'a second FROM',
      line < first.line && name !== 'ARG' && `${name} before FROM`,
      name === 'ADD' && /(^|[\s"])(\w+:\/\/|git@)/.test(text) && 'ADD from a URL',
      mount !== undefined && `RUN --mount=${mount}`,
    ];
    return gaps
      .filter(Boolean)
      .slice(0, 1)
      .map((gap) => `${gap} (Dockerfile line ${line})`);
  });
}

/** Splits at blanks outside quotes. The words keep their quotes. */
export const splitWords = (text: string): string[] =>
  text.match(/(?:\\.|"(?:\\.|[^"\\])*"|'[^']*'|\S)+/g) ?? [];

/** The words of an instruction's JSON form, if it has that. */
export function jsonWords(text: string): string[] | undefined {
  const parsed = jsonOrNull(text);
  return Array.isArray(parsed) && parsed.every((word) => typeof word === 'string') ? parsed : undefined;
}

type Variables = Record<string, string>;

const VARIABLE = String.raw`\$\w+|\$\{(?:[^{}]|\{[^{}]*\})*\}`;

function valueOf(reference: string, variables: Variables): string {
  const [, name, colon, operator, word = ''] = /^\$\{?(\w+)(?:(:?)([-+])(.*?))?\}?$/s.exec(reference) ?? [];
  if (name === undefined) throw new InstructionError(`${reference} is not supported`);
  const value = Object.hasOwn(variables, name) ? variables[name] : undefined;
  const isSet = colon ? Boolean(value) : value !== undefined;
  if (operator === '+') return isSet ? expand(word, variables) : '';
  return operator === '-' && !isSet ? expand(word, variables) : (value ?? '');
}

/** Replaces variables as within double quotes, where a backslash escapes only `$`, itself and `also`. */
export function substitute(text: string, variables: Variables, also = ''): string {
  return text.replace(new RegExp(String.raw`\\[$\\${also}]|${VARIABLE}`, 'g'), (match) =>
    match.startsWith('\\') ? match.slice(1) : valueOf(match, variables),
  );
}

/** Replaces variables and removes quotes. */
export function expand(word: string, variables: Variables): string {
  return word.replace(new RegExp(String.raw`\\.|'[^']*'|"(?:\\.|[^"\\])*"|${VARIABLE}`, 'gs'), (match) => {
    if (match.startsWith('\\')) return match.slice(1);
    if (match.startsWith("'")) return match.slice(1, -1);
    return match.startsWith('"') ? substitute(match.slice(1, -1), variables, '"') : valueOf(match, variables);
  });
}
