/** Reads JSON Lines as people save them, a piece at a time: a dataset's rows can add up to gigabytes. */
import { createReadStream } from 'node:fs';
import { TextDecoder } from 'node:util';
import { codeOf, InputError, messageOf } from '../../core/errors';
import { encodingOf } from '../../core/parse';

const MAX_LINE_LENGTH = 64 * 2 ** 20;
const STRING_OR_NAN = /"[^"\\]*(?:\\.[^"\\]*)*"|NaN|-?Infinity/g;
const OTHER_FORMATS: [start: RegExp, remedy: string][] = [
  [
    /^PAR1/,
    'it is Parquet. Convert it: pandas.read_parquet(FILE).to_json(OUT, orient="records", lines=True)',
  ],
  // eslint-disable-next-line no-control-regex
  [/^\x1f\x8b/, 'it is compressed. Unpack it with gunzip'],
  [/^(\xef\xbb\xbf)?\s*\[/, 'it is a JSON list. Write one object on each line, as jq -c ".[]" does'],
];

async function* linesOf(file: string): AsyncGenerator<string> {
  let decoder: TextDecoder | undefined;
  let line = '';
  let endedInCr = false;
  for await (const bytes of createReadStream(file) as AsyncIterable<Buffer>) {
    if (!decoder) {
      const other = OTHER_FORMATS.find(([start]) => start.test(bytes.toString('latin1', 0, 100)));
      if (other) throw new Error(other[1]);
      decoder = new TextDecoder(encodingOf(bytes));
    }
    const text: string = decoder.decode(bytes, { stream: true });
    const [rest = '', ...begun] = (endedInCr ? text.replace(/^\n/, '') : text).split(/\r\n?|\n/);
    endedInCr = text.endsWith('\r');
    line += rest;
    for (const next of begun) {
      yield line;
      line = next;
    }
    if (line.length > MAX_LINE_LENGTH) break;
  }
  yield line;
}

function parseLine(line: string, where: string): unknown {
  if (line.length > MAX_LINE_LENGTH) throw new InputError(`${where}: the line is longer than 64 MiB.`);
  try {
    return JSON.parse(line);
  } catch {
    try {
      // Python's json module writes these for missing numbers.
      return JSON.parse(line.replace(STRING_OR_NAN, (token) => (token.startsWith('"') ? token : 'null')));
    } catch (error) {
      const remedy = line.includes('\0') ? 'Save the file as UTF-8' : 'Each line must hold one whole object';
      throw new InputError(`${where} is not valid JSON: ${messageOf(error)}. ${remedy}.`);
    }
  }
}

/** `where` is `file:line`. Blank lines are passed over, and so are the byte order marks of files that were joined. */
export async function* readJsonLines(file: string): AsyncGenerator<{ value: unknown; where: string }> {
  let number = 0;
  try {
    for await (const line of linesOf(file)) {
      const where = `${file}:${++number}`;
      if (line.trim() !== '') yield { value: parseLine(line.trim(), where), where };
    }
  } catch (error) {
    if (error instanceof InputError) throw error;
    throw new InputError(
      `Cannot read the dataset ${file}: ${codeOf(error) === 'ENOENT' ? 'it does not exist' : messageOf(error)}.`,
    );
  }
}
