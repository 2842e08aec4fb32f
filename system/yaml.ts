import { readFileSync, statSync } from 'node:fs';
import { isNode, parseDocument } from 'yaml';
import { codeOf, InputError, messageOf } from '../core/errors';
import { decodeText } from '../core/parse';

const MAX_FILE_BYTES = 2 ** 20;

export interface YamlFile {
  value: unknown;
  /** `file:line` of the value at `path`, or of the nearest one above it. */
  locate(path: PropertyKey[]): string;
}

function parseFile(file: string): YamlFile {
  const stats = statSync(file);
  if (!stats.isFile()) throw new Error('it is not a regular file');
  if (stats.size > MAX_FILE_BYTES) throw new Error('it is larger than 1 MiB');
  const text = decodeText(readFileSync(file)).replace(/\r\n?/g, '\n');
  const lineAt = (offset: number): number => text.slice(0, offset).split('\n').length;
  const undecoded = text.search(/[\0\uFFFD]/);
  if (undecoded >= 0) throw new Error(`it is not UTF-8 text, at line ${lineAt(undecoded)}. Save it as UTF-8`);

  const document = parseDocument(text, { merge: true });
  const [problem] = [...document.errors, ...document.warnings];
  if (problem?.code === 'MULTIPLE_DOCS') throw new Error('it holds more than one YAML document');
  const pasted = text.search(/[:-]\u00A0|^ *\u00A0/m);
  if (problem && pasted >= 0)
    throw new Error(`line ${lineAt(pasted)} has a no-break space. Type a plain one`);
  // The lines that the parser quotes may hold a secret.
  if (problem) throw new Error(problem.message.replace(/:\n.*/s, ''));

  const locate = (path: PropertyKey[]): string => {
    if (path.length === 0) return file;
    const node = document.getIn(path, true);
    return isNode(node) && node.range ? `${file}:${lineAt(node.range[0])}` : locate(path.slice(0, -1));
  };
  return { value: document.toJS(), locate };
}

/** Reads YAML as editors save it. `what` and `flag` name the file in messages. */
export function readYaml(file: string, what: string, flag: string): YamlFile {
  try {
    return parseFile(file);
  } catch (error) {
    const cause = codeOf(error) === 'ENOENT' ? `it does not exist. Correct ${flag}` : messageOf(error);
    throw new InputError(`Cannot read the ${what} ${file}: ${cause}.`);
  }
}
