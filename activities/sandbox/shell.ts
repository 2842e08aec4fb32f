import { readFileSync } from 'node:fs';
import { join } from 'node:path';

/** Quotes text as one shell word. */
export function quote(text: string): string {
  return `'${text.replaceAll("'", `'\\''`)}'`;
}

export const quoteAll = (words: string[]): string => words.map(quote).join(' ');

/** Where a system's own programs are, in the usual order. */
export const SYSTEM_PATH = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin';

/** A template for shell source in which every value stays one word of text. */
export function sh(source: TemplateStringsArray, ...values: (string | number)[]): string {
  return String.raw(source, ...values.map((value) => quote(String(value))));
}

const scripts = new Map<string, string>();

/** The source of a script that ships in `activities/`, without its comment lines. */
export function bundledScript(path: string): string {
  let source = scripts.get(path);
  if (source === undefined) {
    source = readFileSync(join(__dirname, '..', path), 'utf8').replace(/^\s*#.*\n/gm, '');
    scripts.set(path, source);
  }
  return source;
}
