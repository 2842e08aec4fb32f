/** Which paths of a workspace are tests, or decide how tests run. */
import ignore from 'ignore';

export type PathRule = (path: string) => boolean;

/** Patterns as in `.gitignore`, laid over the built-in rule. */
export interface TestPaths {
  also: string[];
  except: string[];
}

const STRICT_FOLDER = /(^|\/)(test|tests|testing)[/_]/;
const STRICT_FILE = /(^|\/)(test_[^/]*|[^/]*_tests?|conftest)\.py$/;

/** Rule `strict`'s, which never changes. */
export const isStrictTestPath: PathRule = (path) => STRICT_FOLDER.test(path) || STRICT_FILE.test(path);

const CACHES = [
  /(^|\/)__pycache__\/([^/]+\.pyc(\.\d+)?)?$/,
  /(^|\/)\.((pytest|mypy|ruff)_cache|hypothesis)\/(?!.*\.(py[cod]?|so)$)/s,
];

/** What merely running tests or linters leaves behind. A folder's path ends with a slash. */
export const isCachePath: PathRule = (path) => CACHES.some((cache) => cache.test(path));

/** Python imports these in place of a source file, even where there is none. */
const COMPILED_MODULE = /(\.py[co]|(\.[\w-]+)?\.so)$/;

const FOLDERS = [
  /(^|\/)(tests|__tests__|__snapshots__|testdata|tests?_[^/]*|[^/]+\.(unit)?tests?)\//i,
  /^(test|testing|spec)\//i,
];
// Inside a Python package, a folder of this name is usually product code, such as django/test or numpy/testing.
const INNER_FOLDER = /\/(test|spec)\//i;
const FILES = [
  /^(test_.*|tests?(\.py)?)$/,
  /[._](tests?|unittest|spec)\.\w+$/,
  /[a-z\d](Tests?|IT|Spec)\.(java|kt|scala|groovy|cs|swift|php)$/,
];
const CONFIGURATION = [
  /^(conftest|noxfile|sitecustomize|usercustomize)\.py$/,
  /^(\.?pytest\.(ini|toml)|tox\.ini|\.rspec|phpunit\.xml(\.dist)?)$/,
  /^((jest|vitest|playwright|cypress)\.(config|setup)|karma\.conf|\.mocharc)\./,
];

// `python -m` looks in the working directory first, so only there can a module stand in for the runner.
const SHADOWS_RUNNER = /^(_?pytest|unittest|sitecustomize|usercustomize)(\.py$|\/)/;

function isCommonTestPath(path: string): boolean {
  const name = path.slice(path.lastIndexOf('/') + 1);
  return (
    [...FOLDERS, SHADOWS_RUNNER].some((folder) => folder.test(path)) ||
    (INNER_FOLDER.test(path) && !/\.pyi?$/.test(name)) ||
    [...FILES, ...CONFIGURATION].some((file) => file.test(name))
  );
}

export function testPathRule({ also, except }: TestPaths): PathRule {
  const matcher = (patterns: string[]): PathRule => {
    const rules = ignore({ ignorecase: false, allowRelativePaths: true }).add(patterns);
    return (path) => rules.ignores(path);
  };
  const [isAdded, isExcepted] = [matcher(also), matcher(except)];
  return (path) =>
    !isExcepted(path) &&
    [path, path.replace(COMPILED_MODULE, '.py')].some((name) => isAdded(name) || isCommonTestPath(name));
}
