/** A task's text files, as editors save them. */
import { isUtf8 } from 'node:buffer';
import { existsSync, lstatSync, readFileSync, statSync } from 'node:fs';
import { parse as parseToml, TomlError } from 'smol-toml';
import { InputError, messageOf } from '../../core/errors';
import { decodeText, parseInput } from '../../core/parse';
import { taskConfigSchema, type TaskConfig } from './config';

const MAX_FILE_BYTES = 4 * 1024 * 1024;
const CANARY = /^(<!--.*canary.*-->|#.*canary.*)$/i;

function readBytes(path: string): Buffer {
  try {
    if (statSync(path).size > MAX_FILE_BYTES) throw new Error('it is larger than 4 MiB');
    return readFileSync(path);
  } catch (error) {
    if (!existsSync(path) && lstatSync(path, { throwIfNoEntry: false }))
      throw new InputError(
        `${path} is a link to something that is no part of the task. Put the file itself there.`,
      );
    if (!existsSync(path))
      throw new InputError(`${path} is missing. A task needs task.toml, instruction.md and tests/test.sh.`);
    throw new InputError(`Cannot read ${path}: ${messageOf(error)}`);
  }
}

export function readTaskFile(path: string): string {
  const bytes = readBytes(path);
  const text = decodeText(bytes).replace(/\r\n?/g, '\n');
  // A file may hold the replacement character itself. One in another encoding would reach the policy garbled.
  const garbled = isUtf8(bytes) ? -1 : text.indexOf('\uFFFD');
  if (garbled < 0) return text;
  throw new InputError(
    `${path}:${text.slice(0, garbled).split('\n').length} is not UTF-8 text. Save it as UTF-8.`,
  );
}

export function readTaskConfig(path: string): TaskConfig {
  const text = readTaskFile(path);
  try {
    return parseInput(taskConfigSchema, parseToml(text), path);
  } catch (error) {
    if (!(error instanceof TomlError)) throw error;
    const isPasted = text.split('\n')[error.line - 1]?.[error.column - 1] === '\u00A0';
    const cause = isPasted
      ? 'it has a no-break space'
      : error.message.split('\n')[0]?.replace('Invalid TOML document: ', '');
    throw new InputError(
      `${path}:${error.line}:${error.column} is not valid TOML: ${cause ?? ''}. Correct that line.`,
    );
  }
}

/** Benchmarks mark their files with a canary that the policy must not see. */
export function readInstruction(path: string): string {
  const lines = readTaskFile(path).split('\n');
  let start = 0;
  while (CANARY.test(lines[start]?.trim() ?? '')) start++;
  while (lines[start]?.trim() === '') start++;
  return lines.slice(start).join('\n');
}

/** A byte order mark and CRLF are mended in the sandbox. What cannot be would pass for the policy's failure there. */
export function checkScript(path: string): void {
  const start = readBytes(path).subarray(0, 200);
  if (start.includes(0)) throw new InputError(`${path}:1 is not UTF-8 text. Save it as UTF-8.`);
  if (/^[^\n]*\r[^\n]/.test(start.toString()))
    throw new InputError(`${path}:1 ends with a bare carriage return. Save it with LF line endings.`);
}
